"""Jobs beside their peers: `python -m benchmarks.jobs [embed] [driver]`.

embed: `ortcore job` on a gzipped CSV of sentences, against fastembed on ONNX Runtime.
driver: the driver's CPU time for a row, when nodes read and write and when it relays (Linux).
"""

import argparse
import contextlib
import csv
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.dataset
from onnx.helper import make_node

from benchmarks import models
from benchmarks.cluster import two_nodes, write_rows
from ortcore.cluster import run_job
from ortcore.testing import make_model
from ortcore_cluster.connection import connected
from ortcore_cluster.jobs.runner import Runner


def sentences(tokenizer_file, count):
    """Of common words: 15 on average, and a few much longer, as in prose."""
    vocabulary = json.loads(tokenizer_file.read_text(encoding="utf-8"))["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha()][:8000]
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(2.6, 0.45, count).astype(int) + 1
    return [" ".join(words[n] for n in rng.integers(len(words), size=k)) + "." for k in lengths]


def fastembed(folder, texts, batch_size):
    """Its vectors, which are means scaled to length 1, and its rate."""
    from fastembed import TextEmbedding

    folder.mkdir(exist_ok=True)
    shutil.copy(models.path("minilm"), folder / "model.onnx")
    for name in ("config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        shutil.copy(models.hub_file(models.MINILM_REPOSITORY, f"{name}.json"), folder)
    peer = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2",
        cache_dir=str(folder),
        specific_model_path=str(folder),
        local_files_only=True,
    )
    list(peer.embed(texts[:32]))
    start = time.perf_counter()
    vectors = np.array(list(peer.embed(texts, batch_size=batch_size)))
    return vectors, len(texts) / (time.perf_counter() - start)


def embed(arguments, folder):
    tokenizer = models.hub_file(models.MINILM_REPOSITORY, "tokenizer.json")
    texts = sentences(tokenizer, arguments.sentences)
    with gzip.open(folder / "in.csv.gz", "wt", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    command = [sys.executable, "-m", "ortcore", "job", models.path("minilm"), "--json"]
    command += ["--input", folder / "in.csv.gz", "--output", folder / "out", "--no-progress"]
    command += ["--text", "text", "--tokenizer", tokenizer, "--pool", "mean", "--normalize"]
    start = time.perf_counter()
    summary = json.loads(subprocess.check_output(command))
    start_up = time.perf_counter() - start - summary["seconds"]
    rate = summary["rows_per_second"]
    print(
        f"{summary['rows']} sentences: {rate:.0f} a second, and {start_up:.0f} s to start and end"
    )
    column = pyarrow.dataset.dataset(folder / "out").to_table()["embedding"].combine_chunks()
    found = column.flatten().to_numpy().reshape(len(texts), -1)
    # Its rate does not depend on the number of rows, and it is slow.
    step = max(len(texts) // arguments.peer_sentences, 1)
    for batch_size in (256, 32, 8):
        expected, peer_rate = fastembed(folder / "peer", texts[::step], batch_size)
        print(
            f"  fastembed in batches of {batch_size}: {peer_rate:.0f} a second, so "
            f"{rate / peer_rate:.2f} times (target 1.2); largest difference "
            f"{np.abs(found[::step] - expected).max():.1e}"
        )


@contextlib.contextmanager
def timed_runs():
    """CPU time from each job's first task to its last: on all threads, and on the job's own."""
    seconds, run = [], Runner.run

    def timed(self):
        start = np.array([time.process_time(), time.thread_time()])
        run(self)
        self._folder.flush()
        seconds.append([time.process_time(), time.thread_time()] - start)

    Runner.run = timed
    try:
        yield seconds
    finally:
        Runner.run = run


def driver(arguments, folder):
    """A look-up stands for the model, as only the sizes matter."""
    table = np.random.default_rng(0).standard_normal((30000, 384), np.float32)
    inputs = dict.fromkeys(models.feed("minilm"), (np.int64, ["n", 128]))
    nodes = [make_node("Gather", ["table", "input_ids"], ["tokens"])]
    model = make_model(nodes, inputs, None, {"table": table})
    write_rows(folder / "in.parquet", arguments.rows, 128)
    costs = {}
    with two_nodes() as address, connected(address), contextlib.chdir(folder):
        # The nodes have another working folder, so they do not see the second path.
        for name, path in {"direct": folder, "relayed": Path("/proc/self/cwd")}.items():
            with timed_runs() as seconds:
                summary = run_job(model, path / "in.parquet", path / "out", progress=False)
            assert {node.relayed for node in summary.nodes} == {name == "relayed"}
            shutil.rmtree(folder / "out")
            costs[name], own = seconds[0] / arguments.rows
            print(
                f"{name}: {1e6 * costs[name]:.1f} µs of the driver's CPU for a row of 128 x 384 "
                f"floats ({1e6 * own:.1f} on its main thread), at {summary.rows_per_second:.0f} "
                "rows a second"
            )
    print(f"  relayed / direct {costs['relayed'] / costs['direct']:.0f} (target 50)")


if __name__ == "__main__":
    parts = {"embed": embed, "driver": driver}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--sentences", type=int, default=100_000)
    parser.add_argument("--peer-sentences", type=int, default=4000, help="a sample of those")
    parser.add_argument("--rows", type=int, default=65536, help="for `driver`; 200 kB each")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](options, Path(scratch))
