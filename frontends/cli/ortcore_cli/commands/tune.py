"""`ortcore tune`."""

import argparse
import json

from ortcore.frontend import PROVIDERS_VARIABLE
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show
from ortcore_cli.tools.tune import Tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    shared.add_inputs(parser)
    parser.add_argument("--tolerance", type=float, default=0.0, help="relative L2 error allowed")
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each candidate")


def run(arguments: argparse.Namespace) -> None:
    setup = shared.setup(arguments)
    feeds = shared.feeds(arguments, setup.model.inputs)
    tuner = Tuner(setup, feeds, arguments.tolerance, arguments.seconds)
    trials = list(tuner.trials())
    chosen = tuner.choose(trials)
    rows = (
        (
            trial.label,
            f"{1e3 * trial.seconds:.3f}",
            f"{trials[0].seconds / trial.seconds:.2f}",
            f"{trial.error:.1e}",
            "chosen" if trial is chosen else "too inexact" if trial.error > tuner.limit else "",
            trial.note,
        )
        for trial in trials
    )
    lines = [format_table(("candidate", "ms", "speed", "error", "", ""), rows)]
    if not arguments.input:
        lines += ["The inputs were random. Errors on real data may differ: give it with --input."]
    lines += ["", f"Use as providers=, --providers or {PROVIDERS_VARIABLE}:"]
    lines += [json.dumps(chosen.providers)]
    entries = [
        {"providers": t.providers, "ms": 1e3 * t.seconds, "error": t.error, "note": t.note}
        for t in trials
    ]
    show(arguments, {"providers": chosen.providers, "trials": entries}, lines)
