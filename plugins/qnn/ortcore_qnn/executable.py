"""Running a QNN graph in place of an ONNX partition."""

import csv
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    Compiled,
    Declined,
    Executable,
    Fail,
    RunContext,
    Value,
    numpy_dtype,
    static_shape,
    warn,
)
from ortcore_qnn.binding.graph import Graph
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.binding.profile import Event, execute_profiled
from ortcore_qnn.binding.spec import Quant, Shape, Tensor
from ortcore_qnn.interface import Interface
from ortcore_qnn.saved import save


class ProfileLog:
    """Appends the library's measurements of each execution to a CSV file."""

    def __init__(self, path: Path, level: str) -> None:
        self.path, self.level = path, level
        self._lock = threading.Lock()

    def write(self, graph: str, events: Sequence[Event]) -> None:
        try:
            with self._lock, self.path.open("a", newline="", encoding="utf-8") as file:
                header = [] if file.tell() else [("graph", *Event._fields)]
                csv.writer(file).writerows([*header, *((graph, *event) for event in events)])
        except OSError as error:
            warn(f"QNN's profile cannot be written to {self.path}: {error}")


class _Result(NamedTuple):
    """An output of the QNN graph, with the type and shape that the ONNX graph gives it."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    quant: Quant | None

    @classmethod
    def of(cls, name: str, tensor: Tensor, value: ir.Value) -> "_Result":
        dtype = numpy_dtype(value.dtype) if value.dtype else tensor.dtype
        shape, quant = static_shape(value), tensor.quant if dtype.kind == "f" else None
        return cls(name, dtype, tensor.shape if shape is None else shape, quant)

    def read(self, arrays: Mapping[str, Array]) -> Array:
        array = arrays[self.name]
        if self.quant:
            array = self.quant.decode(array)
        elif array.dtype == np.float32:
            # Widening float16, the library sets the last bit, so that 3 would not be whole.
            array = (array.view(np.uint32) & ~np.uint32(1)).view(np.float32)
        return array.reshape(self.shape).astype(self.dtype, copy=False)


class QnnExecutable(Executable):
    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        outputs: Sequence[ir.Value],
        profile: ProfileLog | None,
        notes: Sequence[str],
    ) -> None:
        self._graph: Graph | None = graph
        self._interface = interface
        self._profile = profile
        self._results = [
            _Result.of(name, graph.signature.outputs[name], value)
            for name, value in zip(interface.outputs, outputs)
        ]
        self.notes = notes

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        graph = self._open_graph()
        arrays = {name: inputs[position] for name, position in self._interface.inputs.items()}
        self._interface.check(arrays)
        try:
            results = self._execute(graph, _converted(arrays, graph))
        except QnnError as error:
            raise Declined(str(error)) from None
        self._interface.check(results)
        return [result.read(results) for result in self._results]

    def _execute(self, graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
        if self._profile is None:
            return graph.execute(feeds)
        results, events = execute_profiled(graph, feeds, self._profile.level)
        self._profile.write(graph.name, events)
        return results

    def export(self) -> Compiled:
        try:
            return save(self._open_graph(), self._interface)
        except QnnError as error:
            raise Fail(f"QNN cannot save its context: {error}") from None

    def close(self) -> None:
        self._graph = None

    def _open_graph(self) -> Graph:
        if self._graph is None:
            raise Fail("The QNN graph is closed.")
        return self._graph


def _converted(arrays: Mapping[str, Array], graph: Graph) -> dict[str, Array]:
    """The limits have been checked, so narrowing loses nothing."""
    feeds = {}
    for name, tensor in graph.signature.inputs.items():
        array = arrays[name]
        if array.size * tensor.dtype.itemsize != tensor.nbytes:
            raise Declined(f"{name!r} has shape {list(array.shape)}, not {list(tensor.shape)}")
        if tensor.quant and array.dtype.kind == "f":
            array = tensor.quant.encode(array, tensor.dtype)
        feeds[name] = np.ascontiguousarray(array, tensor.dtype).reshape(tensor.shape)
    return feeds
