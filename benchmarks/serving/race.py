"""Requests a second and latency, beside KServe. The servers take turns."""

import asyncio
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import forest, models
from benchmarks.serving import servers
from benchmarks.serving.clients import GrpcClient, HttpClient, JsonClient
from benchmarks.serving.load import closed_loop

PROTOCOLS = {"binary HTTP": HttpClient, "JSON": JsonClient, "gRPC": GrpcClient}
FEEDS = 64


async def race(kserve_python, clients, seconds, rounds):
    with tempfile.TemporaryDirectory() as folder:
        tree, rows = forest.export(*forest.FORESTS["forest, depth 8"], FEEDS)
        files = {"tree": Path(folder, "tree.onnx"), "minilm": models.path("minilm")}
        files["tree"].write_bytes(tree)
        feeds = {
            "tree": [{"X": row[None]} for row in rows["X"]],
            "minilm": [models.feed("minilm", 1, 16, seed) for seed in range(FEEDS)],
        }
        with servers.ours(files) as ours, servers.kserve(kserve_python, files) as peer:
            print(f"{'':28}{'requests/s':>12}{'p50, ms':>10}{'p99, ms':>10}")
            for name, own in feeds.items():
                expected = onnxruntime.InferenceSession(files[name]).run(None, own[0])[-1]
                entrants = {
                    "ortcore": (ours, name),
                    "KServe": (peer, name),
                    "KServe, threads": (peer, f"{name}-threads"),
                }
                for protocol, kind in PROTOCOLS.items():
                    for entrant in entrants.values():
                        await _check(*entrant, kind, own[0], expected)
                    for count in clients:
                        print(f"{name}, {protocol}, {count} clients")
                        _show(await _turns(entrants, kind, own, count, seconds, rounds))


async def _check(server, model, kind, feed, expected):
    client = await kind.connect(server)
    _, body = await client.send(kind.request(model, feed))
    await client.close()
    found = kind.last_output(body, expected)
    np.testing.assert_allclose(found, expected.ravel(), atol=1e-4)


async def _turns(entrants, kind, feeds, clients, seconds, rounds):
    """By entrant, the rate and two percentiles. The first round warms up."""
    runs = {label: [] for label in entrants}
    for length in [seconds / 4] + [seconds] * rounds:
        for label, (server, model) in entrants.items():
            requests = [kind.request(model, feed) for feed in feeds]
            runs[label].append(await closed_loop(server, kind, requests, clients, length))
            await asyncio.sleep(0.05)  # Its threads stop spinning.
    figures = {}
    for label, (_, *timed) in runs.items():
        latencies = np.concatenate([each for each, _ in timed]) * 1000
        rate = len(latencies) / sum(elapsed for _, elapsed in timed)
        figures[label] = rate, *np.percentile(latencies, [50, 99])
    return figures


def _show(figures):
    for label, (rate, median, tail) in figures.items():
        print(f"  {label:26}{rate:12.0f}{median:10.2f}{tail:10.2f}")
    (rate, _, tail), *peers = figures.values()
    best_rate, best_tail = max(peer[0] for peer in peers), min(peer[2] for peer in peers)
    print(f"  {'over the best of KServe':26}{rate / best_rate:12.2f}{tail / best_tail:20.2f}")
