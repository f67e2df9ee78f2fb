"""`ortcore explain`."""

import argparse
from dataclasses import replace
from pathlib import Path

from ortcore.frontend import Explanation, load
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines, print_table
from ortcore_cli.tools.costs import measure
from ortcore_cli.tools.explain import ONLY_A_CALL_SHOWS, explain
from ortcore_cli.tools.page import render_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_inputs(parser)
    shared.add_session(parser)
    parser.add_argument(
        "--html", type=Path, nargs="?", const="explain.html", metavar="FILE", help="write a page"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="the same as --html FILE")
    parser.add_argument("--measure", action="store_true", help="run, and add time and memory")
    parser.add_argument("--address", help="plan for the Ray cluster at this address")


def run(arguments: argparse.Namespace) -> int:
    measured = None
    if arguments.address:
        explanation = _on_cluster(arguments)
    elif arguments.measure or arguments.input:
        model = load(arguments.model)
        feed, providers = shared.feed(arguments, model.inputs), shared.providers(arguments)
        measured = measure(model, feed, providers, shared.settings(arguments))
        explanation = measured.explanation
    else:
        providers, settings = shared.providers(arguments), shared.settings(arguments)
        sizes = dict(arguments.shape)
        explanation = explain(load(arguments.model), providers, settings, sizes, arguments.seed)

    if page := arguments.output or arguments.html:
        text = render_page(Path(arguments.model).name, explanation, measured)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(text, encoding="utf-8")
    if arguments.json:
        print_json(explanation.to_dict())
    elif page:
        print_lines(explanation.summary(), *explanation.notes, f"Wrote {page}")
    else:
        print_lines(explanation, "")
        rows = (
            (o.op_type, o.domain or "ai.onnx", o.version, o.count, ", ".join(o.types))
            for o in explanation.operators
        )
        print_table(("operator", "domain", "version", "nodes", "types"), rows)
    return 0


def _on_cluster(arguments: argparse.Namespace) -> Explanation:
    from ortcore.cluster import InferenceSession

    providers = shared.providers(arguments) or None
    with InferenceSession(arguments.model, providers, arguments.address) as session:
        return replace(session.explain(), notes=["No call was made.", ONLY_A_CALL_SHOWS])
