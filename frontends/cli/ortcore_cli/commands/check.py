"""`ortcore check`."""

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from ortcore.errors import InvalidArgument
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show
from ortcore_cli.tools.check import DEFAULT_TOLERANCE, Checker, CheckResult

_CAUSES = {
    "own": "It is that far off on the very inputs that it had.",
    "accumulated": "No node is that far off alone: smaller errors add up or grow here.",
    "fused": "It is right when run alone, so the provider merges or specialises it wrongly.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    shared.add_inputs(parser)
    parser.add_argument(
        "--tolerance", type=float, default=DEFAULT_TOLERANCE, help="relative L2 error allowed"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="for the reproducer; by default a new folder here",
    )


def run(arguments: argparse.Namespace) -> int:
    fresh = (Path(f"ortcore-check-{number}") for number in itertools.count(1))
    folder = arguments.output or next(path for path in fresh if not path.exists())
    if (folder / "model.onnx").resolve() == Path(arguments.model).resolve():
        raise InvalidArgument("The reproducer would replace the model: choose another --output.")
    setup = shared.setup(arguments)
    feed = shared.feed(arguments, setup.model.inputs)
    result = Checker(setup, feed, arguments.tolerance).run(folder)
    show(arguments, asdict(result) | {"ok": result.ok}, _lines(result))
    return 0 if result.ok else 1


def _lines(result: CheckResult) -> Iterator[str]:
    if errors := result.output_errors:
        yield format_table(("output", "error"), ((name, f"{e:.1e}") for name, e in errors.items()))
    else:
        yield "The model draws random numbers, so only each node's own error is checked."
    if (culprit := result.culprit) is None:
        yield f"No node diverges from the exact run by more than {result.tolerance:g}."
        return
    where = f"{culprit.op_type} node {culprit.node!r} on {culprit.provider or 'the core'}"
    yield from ("", f"First divergence beyond {result.tolerance:g}: {where}.")
    yield _CAUSES[result.cause]
    if result.growth:
        yield from ("", "Where the error grows:")
        rows = (
            (n.node, n.op_type, *(f"{e:.1e}" for e in (n.inherited_error, n.error, n.own_error)))
            for n in result.growth
        )
        yield format_table(("node", "operator", "error in", "error out", "own error"), rows)
    yield from ("", "Reproducer: " + ", ".join(map(str, result.reproducer)))
    if result.remedy is None:
        yield "No exclusion or option that was tried brings the outputs within the tolerance."
    else:
        yield from ("These providers stay within the tolerance:", json.dumps(result.remedy))
