"""`ortcore bench`: timing a model, in turns with ONNX Runtime."""

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ortcore.frontend import RunContext, write_trace
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show
from ortcore_cli.tools.costs import Cost, measure
from ortcore_cli.tools.peer import PEER, NoPeer, start_peer
from ortcore_cli.tools.setup import Feed, Setup, run_feeds, warm_up
from ortcore_cli.tools.timing import TURNS, time_calls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    shared.add_inputs(parser)
    parser.add_argument("--seconds", type=float, default=2.0, help="least time for each runtime")
    parser.add_argument("--runs", type=shared.natural, default=5, help="least number of runs")
    parser.add_argument("--alone", action="store_true", help="do not time ONNX Runtime")
    parser.add_argument("--profile", action="store_true", help="show top costs and peak memory")
    parser.add_argument("--top", type=shared.natural, default=10, help="rows in each table")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a Chrome trace")


def run(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    setup = shared.setup(arguments)
    reading = time.perf_counter() - start
    feed = shared.feed(arguments, setup.model.inputs)
    result = _bench(setup, feed, arguments, reading)
    lines = list(_time_lines(result))
    if arguments.profile or arguments.trace:
        measured = measure(setup, feed)
        operators, nodes = measured.operators[: arguments.top], measured.nodes[: arguments.top]
        result["profile"] = {
            "run_ms": measured.run_milliseconds,
            "operators": list(map(asdict, operators)),
            "nodes": list(map(asdict, nodes)),
            "memory": measured.memory.to_dict(),
        }
        if arguments.trace:
            write_trace(measured.events, arguments.trace)
        if arguments.profile:
            lines += ["", f"A profiled run takes {measured.run_milliseconds:.2f} ms:"]
            lines += [_cost_table("operator", operators), "", _cost_table("node", nodes), ""]
            lines.append(measured.memory)
    show(arguments, result, lines)


def _bench(
    setup: Setup, feed: Feed, arguments: argparse.Namespace, reading: float
) -> dict[str, Any]:
    """Times in milliseconds. `reading` is the seconds that reading the model's file took."""
    start = time.perf_counter()
    with setup.open() as engine, contextlib.ExitStack() as stack:
        ready = time.perf_counter()
        (outputs,) = run_feeds(engine, feed)
        first = time.perf_counter()
        warm_up(engine, feed)
        peer, skipped = None, "not asked for"
        if not arguments.alone:
            try:
                peer = stack.enter_context(start_peer(arguments.model, feed, arguments.threads))
            except NoPeer as reason:
                skipped = str(reason)

        turn = arguments.seconds / TURNS, math.ceil(max(arguments.runs, 1) / TURNS)
        ours: list[float] = []
        theirs: list[float] = []
        for _ in range(TURNS):
            ours += time_calls(lambda: engine.run(None, feed, RunContext()), *turn)
            theirs += peer.take_turn(*turn) if peer else []

        result: dict[str, Any] = {
            "providers": list(engine.selection.options),
            "inputs": {name: list(np.shape(value)) for name, value in feed.items()},
            "ortcore": _summary(ours, reading + ready - start, first - ready),
            PEER: None,
        }
        if peer is None:
            return result | {"peer_skipped": skipped}
        return result | {
            PEER: _summary(theirs, peer.about["load"], peer.about["first"])
            | {"version": peer.about["version"]},
            "speedup": statistics.median(theirs) / statistics.median(ours),
            "relative_error": peer.error_of(outputs),
        }


def _summary(times: Sequence[float], load: float, first: float) -> dict[str, Any]:
    return {
        "median_ms": 1e3 * statistics.median(times),
        "p90_ms": 1e3 * float(np.quantile(times, 0.9)),
        "runs": len(times),
        "load_ms": 1e3 * load,
        "first_run_ms": 1e3 * first,
    }


def _time_lines(result: dict[str, Any]) -> Iterator[object]:
    yield "Inputs: " + ", ".join(f"{name!r} {shape}" for name, shape in result["inputs"].items())
    keys = "median_ms", "p90_ms", "load_ms", "first_run_ms"
    sides = [(f"ortcore ({', '.join(result['providers'])})", result["ortcore"])]
    if result[PEER]:
        sides.append((f"ONNX Runtime {result[PEER]['version']} (CPU)", result[PEER]))
    rows = ((name, *(f"{side[key]:.3f}" for key in keys), side["runs"]) for name, side in sides)
    yield format_table(("runtime", "median ms", "p90 ms", "load ms", "first run ms", "runs"), rows)
    if result[PEER]:
        yield (
            f"ortcore runs at {result['speedup']:.2f} times ONNX Runtime's speed; their outputs "
            f"differ by {result['relative_error']:.1e} (relative L2)."
        )
    else:
        yield f"ONNX Runtime was not timed: {result['peer_skipped']}."


def _cost_table(what: str, costs: Sequence[Cost]) -> str:
    rows = ((c.name, c.provider, f"{c.milliseconds:.3f}", f"{c.share:.1%}") for c in costs)
    return format_table((what, "provider", "ms", "share"), rows)
