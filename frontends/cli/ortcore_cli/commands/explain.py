"""`ortcore explain`."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import ortcore.cluster
from ortcore.errors import OrtcoreError
from ortcore.frontend import ENABLE, FOLDER_ENTRY, Explanation, ModelEngine, has_huge_tensor, walk
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show
from ortcore_cli.page import OPERATOR_COLUMNS, operator_rows, render_page
from ortcore_cli.tools.costs import measure
from ortcore_cli.tools.inputs import random_inputs
from ortcore_cli.tools.setup import Setup, run_feeds

_ONLY_A_CALL_SHOWS = (
    "Only a call shows which calls a provider declines, and whether a partition that waits for its "
    "shapes compiles."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    shared.add_inputs(parser)
    parser.add_argument(
        "--html", type=Path, nargs="?", const="explain.html", metavar="FILE", help="write a page"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="the same as --html FILE")
    parser.add_argument("--measure", action="store_true", help="run, and add time and memory")
    parser.add_argument("--address", help="plan for the Ray cluster at this address")


def run(arguments: argparse.Namespace) -> None:
    measured = None
    if arguments.address:
        providers = shared.cluster_providers(arguments)
        with ortcore.cluster.InferenceSession(arguments.model, providers, arguments.address) as s:
            report: Explanation = s.explain()
        report.notes = ["No call was made.", _ONLY_A_CALL_SHOWS]
    elif arguments.measure or arguments.input:
        setup = shared.setup(arguments)
        measured = measure(setup, shared.feed(arguments, setup.model.inputs))
        report = measured.explanation
    else:
        setup = shared.with_fixed_shapes(arguments, shared.setup(arguments))
        report = _explain(setup, arguments.seed)

    if page := arguments.output or arguments.html:
        text = render_page(Path(arguments.model).name, report, measured)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(text, encoding="utf-8")
        show(arguments, report.to_dict(), [report.summary(), *report.notes, f"Wrote {page}"])
    else:
        table = format_table(OPERATOR_COLUMNS, operator_rows(report))
        show(arguments, report.to_dict(), [report, "", table])


def _explain(setup: Setup, seed: int) -> Explanation:
    """Compile, and make a trial call where that is safe. Nothing is saved or dumped."""
    config = {k: v for k, v in setup.settings.config.items() if k not in (ENABLE, FOLDER_ENTRY)}
    with setup.with_settings(config=config, plan_absent=True).open() as engine:
        report, absent = engine.explain(), engine.selection.absent
        for part in report.partitions:
            if part.provider in absent:
                part.notes.append(f"cannot run here, so not compiled: {absent[part.provider]}")
        if obstacle := next(_obstacles_to_a_call(engine, report), None):
            return replace(report, notes=[f"No call was made: {obstacle}.", _ONLY_A_CALL_SHOWS])
        try:
            feed = random_inputs(engine.model.inputs, seed=seed)
            run_feeds(engine, feed)
        except OrtcoreError as error:
            # The inputs may be at fault, so what was built for them says nothing.
            failure = f"A call with random inputs failed; try --shape or --input. {error}"
            return replace(report, notes=[failure, _ONLY_A_CALL_SHOWS])
        shapes = ", ".join(f"{name!r} {list(array.shape)}" for name, array in feed.items())
        notes = [
            f"After one call with random inputs: {shapes or 'none'}.",
            "A provider may treat other shapes or values differently; --input calls with yours.",
        ]
        return replace(engine.explain(), notes=notes)


def _obstacles_to_a_call(engine: ModelEngine, report: Explanation) -> Iterator[str]:
    for part in report.partitions:
        if part.provider in engine.selection.absent:
            yield f"{part.provider} cannot run here"
    if any(node.op_type == "Loop" for node in walk(engine.model.graph)):
        yield "a Loop might never end on random inputs; give real ones with --input"
    if has_huge_tensor(engine.model.graph):
        yield "it would take much memory; ask for one with --measure or --input"
