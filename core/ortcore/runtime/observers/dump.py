"""Writing the inputs and outputs of chosen nodes to .npy files."""

import contextlib
import itertools
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortcore.contract.errors import Fail
from ortcore.contract.executable import RunContext, Span
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.types import Value
from ortcore.runtime.observers.watch import watched
from ortcore.runtime.stage import Call

FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY = "debug.dump_dir", "debug.dump_nodes", "debug.dump_ops"
FORMAT_VERSION = 1


class DumpedNode(NamedTuple):
    name: str
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class DumpPlan(NamedTuple):
    """The values of the outer nodes are added to the graph's outputs: any provider gives those."""

    outer: Sequence[DumpedNode]
    added_outputs: Sequence[str]
    # Nodes within bodies, by name and operator. Their values are taken from spans.
    nested: set[tuple[str, str]]


class Dump:
    def __init__(self, plan: DumpPlan, folder: Path, transfers: Transfers) -> None:
        self._plan = plan
        self._folder = folder
        self._transfers = transfers
        self._runs = itertools.count()

    def around(self, call: Call) -> Call:
        def dumping(inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
            writer = _RunDump(self._new_folder(), self._plan.nested, self._transfers)
            outputs = watched(call, lambda _: contextlib.nullcontext(writer))(inputs, run)
            kept = len(outputs) - len(self._plan.added_outputs)
            values = dict(zip(self._plan.added_outputs, outputs[kept:]))
            for name, op_type, *sides in self._plan.outer:
                writer.write(name, op_type, *({n: values[n] for n in side} for side in sides))
            writer.finish()
            return outputs[:kept]

        return dumping

    def _new_folder(self) -> Path:
        while True:
            folder = self._folder / f"run_{next(self._runs):04}"
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    return folder
            except OSError as error:
                raise Fail(f"Cannot dump to {str(self._folder)!r}: {error.strerror}.") from None


class _RunDump:
    def __init__(self, folder: Path, nested: set[Any], transfers: Transfers) -> None:
        self._folder = folder
        self._nested = nested
        self._transfers = transfers
        self._entries: list[dict[str, Any]] = []

    def record(self, span: Span) -> None:
        if span.category == "node" and (span.name, span.op_type) in self._nested:
            self.write(span.name, span.op_type, span.inputs, span.outputs)

    def write(
        self, name: str, op_type: str, inputs: Mapping[str, Value], outputs: Mapping[str, Value]
    ) -> None:
        stem = f"{len(self._entries):05}_{re.sub(r'[^A-Za-z0-9-]+', '_', name).strip('_')[-80:]}"
        entry: dict[str, Any] = {"node": name, "op_type": op_type}
        for side, values in (("input", inputs), ("output", outputs)):
            entry[f"{side}s"] = [
                {"value": value_name, "files": self._save(f"{stem}_{side}{position}", value)}
                for position, (value_name, value) in enumerate(values.items())
            ]
        self._entries.append(entry)

    def _save(self, stem: str, value: Value) -> list[str]:
        if isinstance(value, list):
            return [f for n, item in enumerate(value) for f in self._save(f"{stem}_{n}", item)]
        if value is None or isinstance(value, dict):
            return []
        np.save(self._folder / f"{stem}.npy", storable(self._transfers.move(value, HOST)))
        return [f"{stem}.npy"]

    def finish(self) -> None:
        index = json.dumps({"format_version": FORMAT_VERSION, "nodes": self._entries}, indent=1)
        (self._folder / "index.json").write_text(index, encoding="utf-8")


def save_arrays(path: Path, arrays: Mapping[str, Value]) -> None:
    """Write an .npz file. `np.savez` would mistake some names for its own parameters."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array))


def storable(array: Value) -> Value:
    """`array` in a type that .npy holds without pickle, with the same values."""
    if array.dtype.hasobject:
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
