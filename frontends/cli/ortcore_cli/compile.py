"""`ortcore compile`."""

import argparse
from dataclasses import asdict
from pathlib import Path

from ortcore.frontend import load
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines
from ortcore_cli.tools.compile import compile_model
from ortcore_cli.tools.inputs import resolve_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_shapes(parser)
    shared.add_session(parser)
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="a folder, or an .onnx file"
    )


def run(arguments: argparse.Namespace) -> int:
    model, given = load(arguments.model), dict(arguments.shape)
    shapes = resolve_shapes(model.inputs, given) if given else {}
    dimensions = {name: shape[0] for name, shape in given.items() if name not in shapes}
    settings = shared.settings(arguments, shapes=shapes, dimensions=dimensions)
    result = compile_model(model, shared.providers(arguments), settings, arguments.output)
    if arguments.json:
        print_json(asdict(result))
        return 0
    print_lines(*result.notes, *(f"Wrote {path}" for path in result.files))
    if result.model:
        print_lines(f"Open {result.model} in place of the original, with the same providers.")
    return 0
