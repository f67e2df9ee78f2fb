"""`ortcore check`."""

import argparse
import itertools
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ortcore.errors import InvalidArgument
from ortcore.frontend import load
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines, print_table
from ortcore_cli.tools.check import DEFAULT_TOLERANCE, CheckResult, check
from ortcore_cli.tools.error import json_number

_CAUSES = {
    "own": "It is that far off on the very inputs that it had.",
    "accumulated": "No node is that far off alone: smaller errors add up or grow here.",
    "fused": "It is right when run alone, so the provider merges or specialises it wrongly.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_inputs(parser)
    shared.add_session(parser)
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
    model = load(arguments.model)
    result = check(
        model,
        shared.feed(arguments, model.inputs),
        shared.providers(arguments),
        arguments.tolerance,
        output=folder,
        settings=shared.settings(arguments),
    )
    if arguments.json:
        print_json(_finite(asdict(result)) | {"ok": result.ok})
    else:
        _print(result)
    return 0 if result.ok else 1


def _print(result: CheckResult) -> None:
    errors = result.output_errors
    if errors:
        print_table(("output", "error"), ((name, f"{e:.1e}") for name, e in errors.items()))
    else:
        print_lines("The model draws random numbers, so only each node's own error is checked.")
    if (culprit := result.culprit) is None:
        print_lines(f"No node diverges from the exact run by more than {result.tolerance:g}.")
        return
    print_lines(
        "",
        f"First divergence beyond {result.tolerance:g}: {culprit.op_type} node "
        f"{culprit.node!r} on {culprit.provider or 'the core'}.",
        _CAUSES[result.cause],
    )
    if result.growth:
        print_lines("", "Where the error grows:")
        rows = (
            (n.node, n.op_type, *(f"{e:.1e}" for e in (n.inherited_error, n.error, n.own_error)))
            for n in result.growth
        )
        print_table(("node", "operator", "error in", "error out", "own error"), rows)
    print_lines("", "Reproducer: " + ", ".join(map(str, result.reproducer)))
    if result.remedy is None:
        print_lines(
            "No exclusion or option that was tried brings the outputs within the tolerance."
        )
    else:
        print_lines("These providers stay within the tolerance:", json.dumps(result.remedy))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return json_number(value) if isinstance(value, float) else value
