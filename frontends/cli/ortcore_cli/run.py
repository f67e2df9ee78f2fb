"""`ortcore run`."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from ortcore.errors import InvalidArgument
from ortcore.frontend import (
    FOLDER_ENTRY,
    NODES_ENTRY,
    OPS_ENTRY,
    RunContext,
    Value,
    load,
    save_arrays,
)
from ortcore_cli import arguments as shared
from ortcore_cli.output import print_json, print_lines, print_table
from ortcore_cli.tools.engines import opened

_FIRST_VALUES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_inputs(parser)
    shared.add_session(parser)
    parser.add_argument("--output", type=Path, metavar="FILE.npz", help="where to save the outputs")
    parser.add_argument("--dump", metavar="DIR", help="write nodes' inputs and outputs as .npy")
    parser.add_argument("--dump-nodes", default="", help="only these names; * and ? match any")
    parser.add_argument("--dump-ops", default="", help="only these operator types")


def run(arguments: argparse.Namespace) -> int:
    if arguments.dump:
        entries = FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY
        arguments.config += zip(entries, (arguments.dump, arguments.dump_nodes, arguments.dump_ops))
    elif arguments.dump_nodes or arguments.dump_ops:
        raise InvalidArgument("--dump-nodes and --dump-ops need --dump DIR.")
    model = load(arguments.model)
    feed = shared.feed(arguments, model.inputs)
    with opened(model, shared.providers(arguments), shared.settings(arguments)) as engine:
        start = time.perf_counter()
        values = engine.run(None, feed, RunContext())
        milliseconds = 1e3 * (time.perf_counter() - start)
        explanation = engine.explain()
    outputs = {port.name: value for port, value in zip(model.outputs, values)}
    if arguments.output:
        _save(arguments.output, outputs)
    described = [_describe(name, value) for name, value in outputs.items()]
    if arguments.json:
        print_json({"outputs": described, "run_ms": milliseconds, **explanation.to_dict()})
    else:
        rows = ((d["name"], d["dtype"], d["shape"], ", ".join(d["first"])) for d in described)
        print_table(("output", "type", "shape", "first values"), rows)
        print_lines(f"{explanation.summary()}; the run took {milliseconds:.2f} ms")
    return 0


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
