"""`ortcore tune`."""

import argparse
import json
from typing import Any

from ortcore.frontend import PROVIDERS_VARIABLE, load
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines, print_table
from ortcore_cli.tools.error import json_number
from ortcore_cli.tools.tune import EXACT_NODES_OPTION, INT8_NODES_OPTION, Trial, Tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_inputs(parser)
    shared.add_session(parser)
    parser.add_argument("--tolerance", type=float, default=0.0, help="relative L2 error allowed")
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each candidate")


def run(arguments: argparse.Namespace) -> int:
    model = load(arguments.model)
    tuner = Tuner(
        model,
        shared.feeds(arguments, model.inputs),
        arguments.tolerance,
        shared.settings(arguments),
        only=[request.name for request in shared.requests(arguments)],
        seconds=arguments.seconds,
    )
    trials = list(tuner.trials())
    chosen = tuner.choose(trials)
    if arguments.json:
        print_json({"providers": chosen.providers, "trials": list(map(_as_json, trials))})
        return 0
    rows = (
        (
            _label(trial),
            f"{1e3 * trial.seconds:.3f}",
            f"{trials[0].seconds / trial.seconds:.2f}",
            f"{trial.error:.1e}",
            "chosen" if trial is chosen else "too inexact" if trial.error > tuner.limit else "",
            trial.note,
        )
        for trial in trials
    )
    print_table(("candidate", "ms", "speed", "error", "", ""), rows)
    if not arguments.input:
        print_lines("The inputs were random. Errors on real data may differ: give it with --input.")
    print_lines("", f"Use as providers=, --providers or {PROVIDERS_VARIABLE}:")
    print_lines(json.dumps(chosen.providers))
    return 0


def _label(trial: Trial) -> str:
    (entry,) = trial.providers
    name, options = (entry, {}) if isinstance(entry, str) else entry
    shown = (key for key in options if key not in (EXACT_NODES_OPTION, INT8_NODES_OPTION))
    return " ".join([name, *(f"{key}={_text(options[key])}" for key in shown)])


def _text(value: object) -> str:
    return ",".join(value) if isinstance(value, list) else str(value)


def _as_json(trial: Trial) -> dict[str, Any]:
    return {
        "providers": trial.providers,
        "ms": json_number(1e3 * trial.seconds),
        "error": json_number(trial.error),
        "note": trial.note,
    }
