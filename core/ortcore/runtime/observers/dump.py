"""Writing the inputs and outputs of chosen nodes to .npy files."""

import contextlib
import fnmatch
import itertools
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Fail, InvalidArgument
from ortcore.contract.memory import HOST, Transfers, Value
from ortcore.contract.provider import RunContext, Span
from ortcore.graph.nodes import walk
from ortcore.runtime.observers.watch import Call, watched

FOLDER_ENTRY, NODES_ENTRY, OPS_ENTRY = "debug.dump_dir", "debug.dump_nodes", "debug.dump_ops"
FORMAT_VERSION = 1


class Dump:
    """Adds the chosen nodes' values to `graph`'s outputs, so that any provider gives them up."""

    def __init__(self, graph: ir.Graph, config: Mapping[str, str], transfers: Transfers) -> None:
        patterns, op_types = (
            [item.strip() for item in config.get(entry, "").split(",") if item.strip()]
            for entry in (NODES_ENTRY, OPS_ENTRY)
        )
        chosen = [
            node
            for node in walk(graph)
            if not (patterns or op_types)
            or node.op_type in op_types
            or any(node.name == p or fnmatch.fnmatchcase(node.name or "", p) for p in patterns)
        ]
        if not chosen:
            raise InvalidArgument(f"No node matches the dump's filters {patterns + op_types}.")
        self._folder = Path(config[FOLDER_ENTRY])
        self._transfers = transfers
        self._outer = [node for node in chosen if node.graph is graph]
        # Values within a body cannot be outputs; they are taken from the spans that show them.
        self._nested = {(node.name, node.op_type) for node in chosen if node.graph is not graph}
        self._kept = len(graph.outputs)
        touched = (v for node in self._outer for v in (*node.inputs, *node.outputs) if v and v.name)
        extra = list(dict.fromkeys(touched))
        self._names = [str(value.name) for value in extra]
        graph.outputs.extend(extra)
        self._runs = itertools.count()

    def around(self, call: Call) -> Call:
        def dumping(inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
            writer = _RunDump(self._new_folder(), self._nested, self._transfers)
            outputs = watched(call, lambda _: contextlib.nullcontext(writer))(inputs, run)
            values = dict(zip(self._names, outputs[self._kept :]))
            for node in self._outer:
                read, written = (
                    {str(v.name): values[str(v.name)] for v in side if v and v.name}
                    for side in (node.inputs, node.outputs)
                )
                writer.write(node.name or "", node.op_type, read, written)
            writer.finish()
            return outputs[: self._kept]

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
