"""Saving a session's compiled partitions as an EPContext model. See docs/compiled-models.md."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ortcore.contract.errors import Fail, InvalidArgument, warn
from ortcore.contract.provider import Needs
from ortcore.graph import ep_context
from ortcore.graph.model import Model
from ortcore.graph.saved_model import SavedPartition, write_model
from ortcore.planning.settings import EMBED_MODE, ENABLE, FILE_PATH
from ortcore.runtime.compiled import CompiledStage
from ortcore.runtime.deferred import DeferredStage
from ortcore.runtime.program import Program, WiredStage


@dataclass
class Exported:
    """What a built program's providers could save, and a sentence for each partition left."""

    saved: list[SavedPartition] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SaveRequest:
    """The `ep.context_*` entries of a session, checked before anything is compiled."""

    path: Path
    embed: bool
    # How the side files' names start.
    stem: str

    @classmethod
    def of(cls, model: Model, config: Mapping[str, str]) -> Self | None:
        # Programs pass the same options again when they open the model that those wrote.
        if not _switch(config, ENABLE) or any(map(ep_context.is_ep_context, model.graph)):
            return None
        if config.get(FILE_PATH):
            path = Path(config[FILE_PATH]).absolute()
            stem = path.stem
        elif model.path:
            stem = model.path.stem
            path = model.path.with_name(f"{stem}_ctx.onnx")
        else:
            raise InvalidArgument(f"A model that has no path needs {FILE_PATH} with {ENABLE}.")
        if os.path.lexists(path):
            raise Fail(
                f"The EPContext model {str(path)!r} exists already. Open it in place of the "
                f"original, remove it, or set {FILE_PATH} to another file."
            )
        return cls(path, _switch(config, EMBED_MODE), stem)

    def fulfil(self, model: Model, program: Program) -> None:
        exported = export_partitions(model, program)
        if not exported.saved:
            warn(f"{ENABLE} wrote nothing. {' '.join(dict.fromkeys(exported.left))}".strip())
            return
        write_model(model, exported.saved, self.path, embed=self.embed, stem=self.stem)


def _switch(config: Mapping[str, str], key: str) -> bool:
    if config.get(key, "0") not in ("0", "1"):
        raise InvalidArgument(f"The config entry {key} is {config[key]!r}, but must be 0 or 1.")
    return config.get(key) == "1"


def export_partitions(model: Model, program: Program) -> Exported:
    """Ask each partition of the outermost graph for its compiled form. `model` is prepared."""
    exported = Exported()
    for stage, inputs, outputs in _stages(program):
        if isinstance(stage, DeferredStage):
            if stage.needs is Needs.SHAPES:
                _require_fixed_shapes(model, stage.entry.provider)
            exported.left.append(f"{stage.entry.provider} compiles a partition only when called.")
        elif isinstance(stage, CompiledStage):
            name = stage.entry.provider
            if (compiled := stage.executable.export()) is None:
                exported.left.append(f"{name} has no compiled form to save.")
            else:
                read, written = list(map(str, inputs)), list(map(str, outputs))
                exported.saved.append(SavedPartition(name, read, written, compiled))
    return exported


def _stages(program: Program) -> Iterator[WiredStage]:
    """A partition that failed to compile is a program itself, over the same value names."""
    for wired in program.stages:
        yield from _stages(wired.stage) if isinstance(wired.stage, Program) else [wired]


def _require_fixed_shapes(model: Model, provider: str) -> None:
    for port in model.inputs:
        is_fixed = port.shape is not None and all(isinstance(size, int) for size in port.shape)
        if port.dtype is not None and not is_fixed:
            shape = "no declared shape" if port.shape is None else f"the shape {list(port.shape)}"
            raise InvalidArgument(
                f"{provider} compiles for fixed shapes, but input {port.name!r} has {shape}. To "
                "save its work, fix each dynamic dimension with "
                "SessionOptions.add_free_dimension_override_by_name, or give `ortcore compile` "
                "the input's shape."
            )
