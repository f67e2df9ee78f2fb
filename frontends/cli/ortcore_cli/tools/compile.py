"""Saving what providers compile, for opening later without compiling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ortcore.errors import Fail, InvalidArgument
from ortcore.frontend import (
    EMBED_MODE,
    Model,
    PlannedStage,
    Provider,
    Settings,
    Stage,
    catalog,
    export_partitions,
    requests_from,
    write_context_model,
)
from ortcore_cli.tools.engines import opened


@dataclass(frozen=True)
class CompileResult:
    # The model to open in place of the original, if one was written.
    model: Path | None
    files: list[Path]
    notes: list[str]


def compile_model(
    model: Model, providers: Sequence[Any], settings: Settings, output: Path
) -> CompileResult:
    """`output` is a folder, or the .onnx file to write."""
    folder = output.parent if output.suffix == ".onnx" else output
    stem = model.path.stem if model.path else "model"
    target = output if output.suffix == ".onnx" else folder / f"{stem}_ctx.onnx"
    if model.path and target.exists() and target.samefile(model.path):
        raise InvalidArgument(f"{str(target)!r} is the model itself: choose another output.")
    requests = requests_from(providers, environment=False)
    kinds = [request.kind or catalog().providers.get(request.name) for request in requests]
    if any(kind and kind.save is not Provider.save for kind in kinds):
        return _save_in_vendor_format(model, providers, settings, folder)

    with opened(model, providers, settings) as engine:
        exported = export_partitions(engine.model, engine.program)
        notes = list(dict.fromkeys(exported.left))
        if not exported.saved:
            raise Fail(f"There is nothing to save. {' '.join(notes)}".strip())
        embed = settings.config.get(EMBED_MODE) == "1"
        files = write_context_model(engine.model, exported.saved, target, embed=embed)
    return CompileResult(target, files, notes)


def _save_in_vendor_format(
    model: Model, providers: Sequence[Any], settings: Settings, folder: Path
) -> CompileResult:
    """Only planned, since a build machine may lack the device."""
    files: list[Path] = []
    notes: list[str] = []
    with opened(model, providers, replace(settings, plan_only=True)) as engine:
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
