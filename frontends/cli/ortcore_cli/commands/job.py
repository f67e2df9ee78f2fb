"""`ortcore job`."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import ortcore.cluster
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show

ROWS_FAILED = 3
_COUNTS = {
    "--batch-size": "rows in each call",
    "--cpus-per-node": "by default, all that are free",
    "--cpus-per-actor": "by default, all of a node's",
    "--max-replicas": "by default, as many as fit",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    parser.add_argument(
        "--input",
        required=True,
        action="extend",
        nargs="+",
        metavar="PATH",
        help="Parquet, JSON Lines, .npy or .npz files, folders of them, or globs",
    )
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="for Parquet shards; use it again to resume"
    )
    parser.add_argument("--address", help="HOST:PORT or auto; by default, a private local Ray")
    for flag, meaning in _COUNTS.items():
        parser.add_argument(flag, type=shared.natural, metavar="N", help=meaning)
    parser.add_argument(
        "--timeout",
        type=float,
        dest="run_timeout",
        metavar="SECONDS",
        help="after which a worker that has not answered a batch counts as dead",
    )
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    options = ortcore.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    for key, value in shared.config(arguments).items():
        options.add_session_config_entry(key, value)
    limits = _given(arguments, "cpus_per_node", "cpus_per_actor", "max_replicas", "run_timeout")
    # Ray prints its news of dead nodes to the standard output, which is for the summary.
    with contextlib.redirect_stdout(sys.stderr):
        summary = ortcore.cluster.run_job(
            arguments.model,
            arguments.input,
            arguments.output,
            providers=shared.cluster_providers(arguments),
            sess_options=options,
            cluster_options=ortcore.cluster.ClusterOptions(**limits),
            progress=not arguments.no_progress,
            **_given(arguments, "address", "batch_size"),
        )
    show(arguments, summary.to_dict(), _lines(summary))
    return ROWS_FAILED if summary.errors else 0


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The arguments that the user set. The others keep the cluster's defaults."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _lines(summary: "ortcore.cluster.JobSummary") -> Iterator[str]:
    if summary.nodes:
        rows = ((n.name, n.host, n.rows, n.batches, f"{n.busy_seconds:.1f}") for n in summary.nodes)
        yield format_table(("node", "id", "rows", "batches", "busy (s)"), rows)
    yield f"{summary.rows} rows in {summary.shards} shards in {summary.output}"
    if summary.resumed:
        yield f"{summary.resumed} were done by an earlier run"
    if summary.seconds:
        new = summary.rows - summary.resumed
        yield f"{new} took {summary.seconds:.1f} s: {summary.rows_per_second:.1f} rows a second"
    if summary.errors:
        yield f"{summary.errors} failed: the column `error` has each one's reason"
