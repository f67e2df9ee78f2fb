"""`ortcore run`."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from ortcore.errors import InvalidArgument
from ortcore.frontend import FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY, Value, save_arrays
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show
from ortcore_cli.tools.setup import run_feeds

_FIRST_VALUES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    shared.add_inputs(parser)
    parser.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")
    parser.add_argument("--dump", metavar="DIR", help="write nodes' inputs and outputs as .npy")
    parser.add_argument("--dump-nodes", default="", help="only these names; * and ? match any")
    parser.add_argument("--dump-ops", default="", help="only these operator types")


def run(arguments: argparse.Namespace) -> None:
    if arguments.dump:
        entries = FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY
        arguments.config += zip(entries, (arguments.dump, arguments.dump_nodes, arguments.dump_ops))
    elif arguments.dump_nodes or arguments.dump_ops:
        raise InvalidArgument("--dump-nodes and --dump-ops need --dump DIR.")
    setup = shared.setup(arguments)
    feed = shared.feed(arguments, setup.model.inputs)
    with setup.open() as engine:
        start = time.perf_counter()
        (values,) = run_feeds(engine, feed)
        milliseconds = 1e3 * (time.perf_counter() - start)
        explanation = engine.explain()
    outputs = {port.name: value for port, value in zip(setup.model.outputs, values)}
    if arguments.output:
        _save(arguments.output, outputs)
    described = [_describe(name, value) for name, value in outputs.items()]
    rows = ((d["name"], d["dtype"], d["shape"], ", ".join(d["first"])) for d in described)
    table = format_table(("output", "type", "shape", "first values"), rows)
    lines = table, f"{explanation.summary()}; the run took {milliseconds:.2f} ms"
    show(arguments, {"outputs": described, "run_ms": milliseconds, **explanation.to_dict()}, lines)


def _describe(name: str, value: Value) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        dtype, shape, items = str(value.dtype), list(value.shape), [*value.flat[:_FIRST_VALUES]]
    else:
        items = value if isinstance(value, list) else [value]
        dtype, shape, items = type(value).__name__, [len(items)], items[:1]
    return {"name": name, "dtype": dtype, "shape": shape, "first": [str(i)[:80] for i in items]}


def _save(path: Path, outputs: dict[str, Value]) -> None:
    """A sequence is saved item by item, and maps as their keys and values."""
    arrays = {}
    pending = list(outputs.items())
    for name, value in pending:
        if isinstance(value, list):
            pending += [(f"{name}.{position}", item) for position, item in enumerate(value)]
        elif isinstance(value, dict):
            arrays[f"{name}.keys"] = np.array(list(value))
            arrays[f"{name}.values"] = np.array(list(value.values()))
        elif value is not None:
            arrays[name] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    save_arrays(path, arrays)
