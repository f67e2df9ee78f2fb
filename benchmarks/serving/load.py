"""Clients that each send their next request as soon as the last is answered."""

import asyncio
import itertools
import time


async def closed_loop(server, kind, requests, clients, seconds):
    """Each request's latency, and the time that all took."""
    latencies, upcoming = [], itertools.cycle(requests)
    connections = [await kind.connect(server) for _ in range(clients)]
    began = time.perf_counter()

    async def work(connection):
        while (sent := time.perf_counter()) < began + seconds:
            status, body = await connection.send(next(upcoming))
            assert status == 200, (status, body)
            latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*map(work, connections))
    elapsed = time.perf_counter() - began
    for connection in connections:
        await connection.close()
    return latencies, elapsed
