"""`ortcore job`."""

import argparse
import contextlib
import os
import sys

import ortcore.cluster
from ortcore.frontend import PROVIDERS_VARIABLE, SessionOptions
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines, print_table
from ortcore_cluster.jobs.summary import JobSummary
from ortcore_cluster.options import DEFAULT_BATCH_SIZE, ClusterOptions

ROWS_FAILED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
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
    parser.add_argument(
        "--batch-size", type=shared.natural, default=DEFAULT_BATCH_SIZE, metavar="N"
    )
    parser.add_argument(
        "--cpus-per-node", type=shared.natural, metavar="N", help="by default, all that are free"
    )
    parser.add_argument(
        "--cpus-per-actor", type=shared.natural, metavar="N", help="by default, all of a node's"
    )
    parser.add_argument(
        "--max-replicas", type=shared.natural, metavar="N", help="by default, as many as fit"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=ClusterOptions.run_timeout,
        metavar="SECONDS",
        help="after which a worker that has not answered a batch counts as dead",
    )
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    shared.add_session(parser)


def run(arguments: argparse.Namespace) -> int:
    os.environ.pop(PROVIDERS_VARIABLE, None)  # It was the default of --providers, which wins.
    options = SessionOptions()
    options.intra_op_num_threads = arguments.threads
    for key, value in shared.settings(arguments).config.items():
        options.add_session_config_entry(key, value)
    # Ray prints its news of dead nodes to the standard output, which is for the summary.
    with contextlib.redirect_stdout(sys.stderr):
        summary = ortcore.cluster.run_job(
            arguments.model,
            arguments.input,
            arguments.output,
            providers=shared.providers(arguments),
            address=arguments.address,
            batch_size=arguments.batch_size,
            sess_options=options,
            cluster_options=ClusterOptions(
                cpus_per_node=arguments.cpus_per_node,
                cpus_per_actor=arguments.cpus_per_actor,
                max_replicas=arguments.max_replicas,
                run_timeout=arguments.timeout,
            ),
            progress=not arguments.no_progress,
        )
    if arguments.json:
        print_json(summary.to_dict())
    else:
        _print(summary)
    return ROWS_FAILED if summary.errors else 0


def _print(summary: JobSummary) -> None:
    if summary.nodes:
        rows = (
            (node.name, node.host, node.rows, node.batches, f"{node.busy_seconds:.1f}")
            for node in summary.nodes
        )
        print_table(("node", "id", "rows", "batches", "busy (s)"), rows)
    print_lines(f"{summary.rows} rows in {summary.shards} shards in {summary.output}")
    if summary.resumed:
        print_lines(f"{summary.resumed} were done by an earlier run")
    if summary.seconds:
        new = summary.rows - summary.resumed
        print_lines(
            f"{new} took {summary.seconds:.1f} s: {summary.rows_per_second:.1f} rows a second"
        )
    if summary.errors:
        print_lines(f"{summary.errors} failed: the column `error` has each one's reason")
