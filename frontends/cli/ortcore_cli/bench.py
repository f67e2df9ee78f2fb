"""`ortcore bench`."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ortcore.frontend import load, write_trace
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines, print_table
from ortcore_cli.tools.bench import PEER, bench
from ortcore_cli.tools.costs import Cost, Measurements, measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_inputs(parser)
    shared.add_session(parser)
    parser.add_argument("--seconds", type=float, default=2.0, help="least time for each runtime")
    parser.add_argument("--runs", type=shared.natural, default=5, help="least number of runs")
    parser.add_argument("--alone", action="store_true", help="do not time ONNX Runtime")
    parser.add_argument("--profile", action="store_true", help="show top costs and peak memory")
    parser.add_argument("--top", type=shared.natural, default=10, help="rows in each table")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a Chrome trace")


def run(arguments: argparse.Namespace) -> int:
    providers, settings = shared.providers(arguments), shared.settings(arguments)
    model = load(arguments.model)
    feed = shared.feed(arguments, model.inputs)
    result = bench(
        Path(arguments.model),
        feed,
        providers,
        settings,
        seconds=arguments.seconds,
        runs=max(arguments.runs, 1),
        beside_peer=not arguments.alone,
    )
    wanted = arguments.profile or arguments.trace
    measured = measure(model, feed, providers, settings) if wanted else None
    if measured and arguments.trace:
        write_trace(measured.events, arguments.trace)
    if arguments.json:
        print_json(result | ({"profile": _as_json(measured, arguments.top)} if measured else {}))
        return 0
    _print_times(result)
    if measured and arguments.profile:
        print_lines("", f"A profiled run takes {measured.run_milliseconds:.2f} ms:")
        _print_costs("operator", measured.operators[: arguments.top])
        _print_costs("node", measured.nodes[: arguments.top])
        print_lines(measured.memory)
    return 0


def _print_times(result: dict[str, Any]) -> None:
    print_lines(
        "Inputs: " + ", ".join(f"{name!r} {shape}" for name, shape in result["inputs"].items())
    )
    keys = "median_ms", "p90_ms", "load_ms", "first_run_ms"
    sides = [(f"ortcore ({', '.join(result['providers'])})", result["ortcore"])]
    if result[PEER]:
        sides.append((f"ONNX Runtime {result[PEER]['version']} (CPU)", result[PEER]))
    rows = ((name, *(f"{side[key]:.3f}" for key in keys), side["runs"]) for name, side in sides)
    print_table(("runtime", "median ms", "p90 ms", "load ms", "first run ms", "runs"), rows)
    if result[PEER]:
        print_lines(
            f"ortcore runs at {result['speedup']:.2f} times ONNX Runtime's speed; their outputs "
            f"differ by {float(result['relative_error']):.1e} (relative L2)."
        )
    else:
        print_lines(f"ONNX Runtime was not timed: {result['peer_skipped']}.")


def _print_costs(what: str, costs: list[Cost]) -> None:
    rows = ((c.name, c.provider, f"{c.milliseconds:.3f}", f"{c.share:.1%}") for c in costs)
    print_table((what, "provider", "ms", "share"), rows)
    print_lines()


def _as_json(measured: Measurements, top: int) -> dict[str, Any]:
    return {
        "run_ms": measured.run_milliseconds,
        "operators": [asdict(cost) for cost in measured.operators[:top]],
        "nodes": [asdict(cost) for cost in measured.nodes[:top]],
        "memory": measured.memory.to_dict(),
    }
