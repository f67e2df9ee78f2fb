"""`ortcore job`."""

import argparse
import contextlib
import csv
import sys
from collections.abc import Iterator
from typing import Any

import ortcore.cluster
from ortcore.errors import InvalidArgument
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show

ROWS_FAILED = 3
# `run_job` takes these under the same names.
_PASSED_ON = (
    *("address", "batch_size", "encoding", "mix_providers", "outputs", "keep"),
    *("text", "tokenizer", "max_length", "pool", "normalize", "before", "after"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    parser.add_argument(
        "--input",
        required=True,
        action="extend",
        nargs="+",
        metavar="PATH",
        help="Parquet, Arrow, CSV, JSON, text or NumPy files; folders, globs, or URIs such as s3://",
    )
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="for Parquet shards; use it again to resume"
    )
    parser.add_argument("--encoding", help="of text files; by default UTF-8")
    _add_columns(parser)
    parser.add_argument(
        "--address", help="HOST:PORT or auto; by default RAY_ADDRESS, or a private Ray"
    )
    parser.add_argument("--batch-size", type=shared.natural, metavar="N", help="rows in each call")
    shared.add_cluster_limits(parser)
    parser.add_argument(
        "--mix-providers",
        action="store_true",
        help="also use nodes whose providers may give other numbers",
    )
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")


def _add_columns(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what is read and written").add_argument
    add(
        "--bind",
        type=_binding,
        action="extend",
        nargs="+",
        default=[],
        metavar="INPUT=COLUMN,...",
        help="feed an input from a column of another name, or from several side by side",
    )
    lists: dict[str, Any] = {"type": _names, "action": "extend"}
    add("--outputs", **lists, metavar="NAME,...", help="write only these of the model's outputs")
    add("--keep", **lists, metavar="COLUMN,...", help="write these though the model reads them")
    add("--text", metavar="COLUMN", help="tokenize this column")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json")
    add("--max-length", type=shared.natural, metavar="N", help="in tokens; the rest is cut off")
    add("--pool", choices=("mean", "cls"), help="write one vector for each row, as `embedding`")
    add("--normalize", action="store_true", help="scale that vector to length 1")
    add(
        "--before", metavar="FILE.py:NAME", help="a function of a batch's columns, before the model"
    )
    add("--after", metavar="FILE.py:NAME", help="the same, after the model")


def _names(text: str) -> list[str]:
    """A name that has a comma is put in double quotes."""
    return [
        name.strip() for row in csv.reader([text], skipinitialspace=True) for name in row if name
    ]


def _binding(text: str) -> tuple[str, list[str]]:
    name, _, columns = text.partition("=")
    if not (name and _names(columns)):
        raise argparse.ArgumentTypeError(f"{text!r} is not INPUT=COLUMN[,COLUMN...]")
    return name.strip(), _names(columns)


def run(arguments: argparse.Namespace) -> int:
    if len(bind := dict(arguments.bind)) < len(arguments.bind):
        raise InvalidArgument(
            "An input is bound twice. List its columns in one --bind, with commas."
        )
    # Ray prints its news of dead nodes to the standard output, which is for the summary.
    with contextlib.redirect_stdout(sys.stderr):
        summary = ortcore.cluster.run_job(
            arguments.model,
            arguments.input,
            arguments.output,
            providers=shared.cluster_providers(arguments),
            sess_options=shared.session_options(arguments),
            cluster_options=ortcore.cluster.ClusterOptions(**shared.cluster_limits(arguments)),
            progress=not arguments.no_progress,
            bind=bind,
            **shared.given(arguments, *_PASSED_ON),
        )
    show(arguments, summary.to_dict(), _lines(summary))
    return ROWS_FAILED if summary.errors else 0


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
    if relayed := [node.name for node in summary.nodes if node.relayed]:
        yield f"The driver read or wrote for {len(relayed)} of the nodes, such as {relayed[0]}"
    if summary.truncated:
        yield f"{summary.truncated} were truncated to the maximum length"
    if summary.errors:
        yield f"{summary.errors} failed: the column `error` has each one's reason"
