"""`ortcore compile`."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ortcore.errors import Fail, InvalidArgument
from ortcore.frontend import (
    EMBED_MODE,
    PlannedStage,
    Provider,
    Stage,
    catalog,
    export_partitions,
    write_model,
)
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import show
from ortcore_cli.tools.setup import Setup


@dataclass(frozen=True)
class CompileResult:
    # The model to open in place of the original, if one was written.
    model: Path | None
    files: list[Path]
    notes: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    shared.add_shapes(parser)
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="a folder, or an .onnx file"
    )


def run(arguments: argparse.Namespace) -> None:
    setup = shared.with_fixed_shapes(arguments, shared.setup(arguments))
    result = compile_model(setup, arguments.output)
    lines = [*result.notes, *(f"Wrote {path}" for path in result.files)]
    if result.model:
        lines.append(f"Open {result.model} in place of the original, with the same providers.")
    show(arguments, asdict(result), lines)


def compile_model(setup: Setup, output: Path) -> CompileResult:
    """`output` is a folder, or the .onnx file to write."""
    original = setup.model.path
    folder = output.parent if output.suffix == ".onnx" else output
    stem = original.stem if original else "model"
    target = output if output.suffix == ".onnx" else folder / f"{stem}_ctx.onnx"
    if original and target.exists() and target.samefile(original):
        raise InvalidArgument(f"{str(target)!r} is the model itself: choose another output.")
    kinds = [request.kind or catalog().providers.get(request.name) for request in setup.requests]
    if any(kind and kind.save is not Provider.save for kind in kinds):
        return _save_in_vendor_format(setup, folder)

    with setup.with_settings(saving=True).open() as engine:
        exported = export_partitions(engine.model, engine.program)
        notes = list(dict.fromkeys(exported.left))
        if not exported.saved:
            raise Fail(f"There is nothing to save. {' '.join(notes)}".strip())
        embed = setup.settings.config.get(EMBED_MODE) == "1"
        files = write_model(engine.model, exported.saved, target, embed=embed)
    return CompileResult(target, files, notes)


def _save_in_vendor_format(setup: Setup, folder: Path) -> CompileResult:
    """Nodes are placed but not compiled, since a build machine may lack the device."""
    files: list[Path] = []
    notes: list[str] = []
    with setup.with_settings(plan_only=True).open() as engine:
        for stage in _planned(engine.program):
            folder.mkdir(parents=True, exist_ok=True)
            saved = stage.provider.save(stage.part, engine.context, folder)
            files += saved.files
            notes += saved.notes
            if not saved.files:
                notes.append(f"Some nodes stay in the original model, for {stage.provider.name}.")
    if not files:
        why = " ".join(dict.fromkeys(notes)) or "No provider that can save took a node."
        raise Fail(f"There is nothing to save. {why}")
    return CompileResult(None, files, list(dict.fromkeys(notes)))


def _planned(stage: Stage) -> Iterator[PlannedStage]:
    if isinstance(stage, PlannedStage):
        yield stage
    for child in stage.children():
        yield from _planned(child)
