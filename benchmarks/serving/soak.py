"""MiniLM at twice the server's capacity, with bad requests among the good. Requests go out on a
schedule, whether or not earlier ones were answered, and every answer's bits are checked."""

import asyncio
import gzip
import random
import sys
import time
from collections import Counter, defaultdict

import numpy as np

import ortcore
from benchmarks import models
from benchmarks.serving import servers
from benchmarks.serving.clients import GrpcClient, HttpClient, post
from benchmarks.serving.load import closed_loop

MIB = 2**20
FEEDS = 512
# Each kind of request, with its share of all and the status that it deserves if it is let in.
KINDS = {
    "good": (0.93, 200),
    "index out of range": (0.01, 400),
    "wrong rank": (0.02, 400),
    "cut short": (0.02, 400),
    "client goes": (0.0195, None),
    "oversized": (0.00025, 413),
    "expands": (0.00025, 413),
}
GRPC_SHARE = 0.25


class Soak:
    def __init__(self, server, path):
        self.server, self.random = server, random.Random(0)
        self.feeds = [models.feed("minilm", 1, 16, seed) for seed in range(FEEDS)]
        session = ortcore.InferenceSession(path)
        self.answers = [session.run(None, feed)[0].tobytes() for feed in self.feeds]
        self.oversized = {HttpClient: post("m", bytes(65 * MIB)), GrpcClient: bytes(65 * MIB)}
        self.bomb = post("m", gzip.compress(bytes(200 * MIB)), "Content-Encoding: gzip")
        self.idle = {HttpClient: [], GrpcClient: []}
        self.outcomes, self.latencies = Counter(), defaultdict(list)
        self.faults = Counter()

    def request(self, what, kind, number):
        feed = self.feeds[number % FEEDS]
        if what == "index out of range":
            feed = {**feed, "input_ids": feed["input_ids"] + 10**6}
        elif what == "wrong rank":
            feed = {name: array[0] for name, array in feed.items()}
        elif what == "cut short":
            return post("m", b'{"inputs": [') if kind is HttpClient else b"\x0a\xff"
        elif what in ("oversized", "expands"):
            return self.bomb if what == "expands" else self.oversized[kind]
        return kind.request("m", feed, f"<{number}>")

    async def send(self, number):
        (what,) = self.random.choices(list(KINDS), [share for share, _ in KINDS.values()])
        is_grpc = self.random.random() < GRPC_SHARE and what not in ("expands", "client goes")
        kind = GrpcClient if is_grpc else HttpClient
        idle = self.idle[kind]
        while idle and not idle[-1].is_open:
            idle.pop()
        client = idle.pop() if idle else await kind.connect(self.server)
        sent = time.perf_counter()
        answer = client.send(self.request(what, kind, number))
        if what == "client goes":
            await asyncio.sleep(0.02)
            await client.close()
            return
        status, body = await answer
        self.latencies[status].append(time.perf_counter() - sent)
        self.outcomes[what, status] += 1
        if status not in (KINDS[what][1], 503):
            self.faults[kind.__name__, what, status, body[:100]] += 1
        if status == 200 and not self.is_own(body, number):
            self.faults["a wrong answer"] += 1
        if what == "oversized":
            await client.close()
        else:
            idle.append(client)

    def is_own(self, body, number):
        return body.endswith(self.answers[number % FEEDS]) and b"<%d>" % number in body[:200]

    async def overload(self, capacity, seconds):
        """Returns how many requests went out, and the server's resident memory in each second.

        The load rises whenever the server beats `capacity`, as it may on a shared machine.
        """
        began = last = time.perf_counter()
        sent, due, rate, memory, answered = 0, 0.0, 2 * capacity, [], []
        async with asyncio.TaskGroup() as group:
            while (now := time.perf_counter()) < began + seconds:
                # After a stall of its own, the generator does not make up for the whole of it.
                due, last = due + rate * min(now - last, 1), now
                for number in range(sent, int(due)):
                    group.create_task(self.send(number))
                sent = int(due)
                if now - began > len(memory):
                    memory.append(self.server.process.memory_info().rss / MIB)
                    answered = [*answered[-5:], len(self.latencies[200])]
                    rate = 2 * max(capacity, (answered[-1] - answered[0]) / 5)
                await asyncio.sleep(0.005)
        return sent, memory


async def soak(seconds):
    path = models.path("minilm")
    with servers.ours({"m": path}) as server:
        run = Soak(server, path)
        requests = [HttpClient.request("m", feed) for feed in run.feeds]
        latencies, elapsed = await closed_loop(server, HttpClient, requests, 128, 15)
        capacity = len(latencies) / elapsed
        sent, memory = await run.overload(capacity, seconds)
        metrics = server.get("/metrics")[1].decode().splitlines()
    print(*(line for line in metrics if line.startswith("ortcore_responses")), sep="\n")
    answered = len(run.latencies[200]) / seconds
    print(
        f"Capacity {capacity:.0f}, offered {sent / seconds:.0f}, answered {answered:.0f} a second"
    )
    for (what, status), count in sorted(run.outcomes.items()):
        print(f"  {what:20}{status:4}{count:9}")
    for status in (200, 503):
        median, tail = np.percentile(run.latencies[status] or [np.nan], [50, 99]) * 1000
        print(f"Status {status}: median {median:.1f} ms, 99th percentile {tail:.1f} ms")
    for label, measure in (("Median", np.median), ("Peak", np.max)):
        tenths = (f"{measure(part):.0f}" for part in np.array_split(memory, 10))
        print(f"{label} resident MiB in each tenth:", *tenths)
    if run.faults:
        sys.exit(f"Faults: {dict(run.faults)}")
    print("No request was lost, and every answer was the client's own.")
