"""MiniLM on two one-CPU Ray nodes: `python -m benchmarks.cluster [job] [map] [memory]`.

The things compared take turns, and each counts with its best round.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import ortcore
from benchmarks import models
from ortcore.cluster import ClusterOptions, InferenceSession, LocalCluster, run_job

BATCH = 32


@contextlib.contextmanager
def two_nodes(budget=""):
    with LocalCluster() as cluster:
        for _ in range(2):
            cluster.add_node(cpus=1, env={"ORTCORE_WEIGHT_BUDGET": budget})
        yield cluster.address


def write_rows(path, rows, length):
    feed = models.feed("minilm", rows, length)
    columns = {k: pa.FixedSizeListArray.from_arrays(v.ravel(), length) for k, v in feed.items()}
    pq.write_table(pa.table({"id": np.arange(rows), **columns}), path)
    return feed


def rate(work, count):
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def best(rounds, **contenders):
    rates = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: max(found[name] for found in rates) for name in contenders}


def job(arguments, folder):
    model, rows = models.path("minilm"), arguments.rows
    feed = write_rows(folder / "in.parquet", rows, arguments.length)
    batches = [{k: v[at : at + BATCH] for k, v in feed.items()} for at in range(0, rows, BATCH)]
    local = ortcore.InferenceSession(model)
    local.run(None, batches[0])

    busy = {}

    def loop():
        for batch in batches:
            local.run(None, batch)

    def on_nodes(count):
        with tempfile.TemporaryDirectory(dir=folder) as output:
            options = {"cluster_options": ClusterOptions(max_replicas=count), "progress": False}
            summary = run_job(model, folder / "in.parquet", output, address=address, **options)
        busy[count] = sum(node.busy_seconds for node in summary.nodes) / count / summary.seconds
        return summary.rows_per_second

    with two_nodes() as address:
        rates = best(
            arguments.rounds,
            loop=lambda: rate(loop, rows),
            two=lambda: on_nodes(2),
            one=lambda: on_nodes(1),
        )
    print(f"job, {rows} rows of {arguments.length} tokens, rows a second:")
    print("  two nodes {two:.1f}, one node {one:.1f}, a local loop {loop:.1f}".format(**rates))
    print(f"  two nodes / one node {rates['two'] / rates['one']:.2f} (target 1.7)")
    print(f"  two nodes / local loop {rates['two'] / rates['loop']:.2f} (target 0.9)")
    print(f"  actors compute {busy[2]:.0%} of the time on two nodes, {busy[1]:.0%} on one")


def pipeline(arguments, _):
    feeds = [models.feed("minilm", 8, arguments.length, seed) for seed in range(40)]
    with two_nodes("70MB") as address, InferenceSession(models.path("minilm"), None, address) as s:
        assert len(s.explain().stages) == 2
        list(s.map(feeds[:8]))
        rates = best(
            arguments.rounds,
            turns=lambda: rate(lambda: [s.run(None, feed) for feed in feeds], len(feeds)),
            map=lambda: rate(lambda: list(s.map(feeds)), len(feeds)),
        )
    print(f"two stages, batches of 8 x {arguments.length} a second:")
    print("  map {map:.2f}, run in turn {turns:.2f}".format(**rates))
    print(f"  map / run {rates['map'] / rates['turns']:.2f} (target 1.5)")


def memory(_, folder):
    """Two tokens a row keep it short; a row's results are still 3 kB."""
    print("peak memory of `ortcore job`, MB (proportional set size):")
    with two_nodes() as address:
        for rows in (10_000, 100_000):
            write_rows(data := folder / f"{rows}.parquet", rows, 2)
            command = [sys.executable, "-c", "import ortcore_cli; exit(ortcore_cli.main())", "job"]
            command += [models.path("minilm"), "--input", data, "--output", folder / str(rows)]
            command += ["--address", address, "--no-progress"]
            driver, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL), np.zeros(2)
            while driver.poll() is None:
                everything = psutil.Process().children(recursive=True)
                peaks = np.maximum(peaks, [megabytes([driver]), megabytes(everything)])
                time.sleep(0.5)
            assert driver.returncode == 0
            print(f"  {rows:7} rows: the driver {peaks[0]:.0f}, with all of Ray {peaks[1]:.0f}")


def megabytes(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            usage = process.memory_full_info()
            total += getattr(usage, "pss", usage.uss)
    return total / 1e6


if __name__ == "__main__":
    parts = {"job": job, "map": pipeline, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--rows", type=int, default=1536)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](options, Path(scratch))
