"""Finding out what would run where: by compiling, and by a trial call where that is sound."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ortcore.errors import OrtcoreError
from ortcore.frontend import (
    ENABLE,
    FOLDER_ENTRY,
    Engine,
    Explanation,
    Model,
    RunContext,
    Settings,
    has_huge_tensor,
    walk,
)
from ortcore_cli.tools.engines import opened
from ortcore_cli.tools.inputs import random_inputs, resolve_shapes

ONLY_A_CALL_SHOWS = (
    "Only a call shows which calls a provider declines, and whether a partition that waits for its "
    "shapes compiles."
)


def explain(
    model: Model,
    providers: Sequence[Any],
    settings: Settings,
    sizes: Mapping[str, Sequence[int]] = {},
    seed: int = 0,
) -> Explanation:
    """`sizes` has shapes by input name, and single sizes by dimension name."""
    settings = replace(
        settings,
        config={k: v for k, v in settings.config.items() if k not in (ENABLE, FOLDER_ENTRY)},
        shapes=resolve_shapes(model.inputs, sizes) if sizes else {},
        plan_absent=True,
    )
    with opened(model, providers, settings) as engine:
        report, absent = engine.explain(), engine.selection.absent
        for part in report.partitions:
            if part.provider in absent:
                part.notes.append(f"cannot run here, so not compiled: {absent[part.provider]}")
        if obstacle := next(_obstacles_to_a_call(engine, report), None):
            return replace(report, notes=[f"No call was made: {obstacle}.", ONLY_A_CALL_SHOWS])
        try:
            feed = random_inputs(engine.model.inputs, _still_free(sizes, engine), seed=seed)
            engine.run(None, feed, RunContext())
        except OrtcoreError as error:
            # The inputs may be at fault, so what was built for them says nothing.
            failure = f"A call with random inputs failed; try --shape or --input. {error}"
            return replace(report, notes=[failure, ONLY_A_CALL_SHOWS])
        shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in feed.items())
        notes = [
            f"After one call with random inputs: {shapes or 'none'}.",
            "A provider may treat other shapes or values differently; --input calls with yours.",
        ]
        return replace(engine.explain(), notes=notes)


def _still_free(sizes: Mapping[str, Sequence[int]], engine: Engine) -> dict[str, Sequence[int]]:
    """The sizes of the named dimensions that fixing whole inputs has left."""
    free = {size for port in engine.model.inputs for size in port.shape or ()}
    return {name: size for name, size in sizes.items() if name in free and len(size) == 1}


def _obstacles_to_a_call(engine: Engine, report: Explanation) -> Iterator[str]:
    for part in report.partitions:
        if part.provider in engine.selection.absent:
            yield f"{part.provider} cannot run here"
    if any(node.op_type == "Loop" for node in walk(engine.model.graph)):
        yield "a Loop might never end on random inputs; give real ones with --input"
    if has_huge_tensor(engine.model.graph):
        yield "it would take much memory; ask for one with --measure or --input"
