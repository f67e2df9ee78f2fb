"""Running a loaded package in place of an ONNX partition."""

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    Context,
    Declined,
    Executable,
    Fail,
    RunContext,
    Value,
    shape_deciding_inputs,
)
from ortcore_coreml import fitting, sdk
from ortcore_coreml.interface import Input, Interface
from ortcore_coreml.lowering import onnx_type
from ortcore_coreml.options import CoreMLOptions
from ortcore_coreml.running.buffers import InputBuffers

_REMEMBERED_SHAPES = 4096
_LARGEST_HALF = float(np.finfo(np.float16).max)


class CoreMLExecutable(Executable):
    def __init__(
        self,
        model: Any,
        interface: Interface,
        graph: ir.Graph,
        options: CoreMLOptions,
        context: Context,
        files: contextlib.ExitStack | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._model, self._interface, self._files = model, interface, files
        self._names = [value.name for value in graph.inputs]
        self._types = {value.name: onnx_type(value) for value in graph.outputs}
        self._results = [value.name for value in graph.outputs]
        self._is_half = options.precision == "FP16"
        self._shape_check = None
        if interface.is_flexible or shape_deciding_inputs(graph):
            self._shape_check = _ShapeCheck(graph, context)
        # Core ML's synchronous prediction must be called by one thread at a time.
        self._lock = threading.Lock()
        self._buffers = InputBuffers()
        precision = ["floats are float16"] if self._is_half else []
        self.notes = [*precision, *interface.flexible_inputs(), *notes]

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        given = dict(zip(self._names, inputs))
        arrays = [self._checked(port, given[port.onnx_name]) for port in self._interface.inputs]
        if self._shape_check and (reason := self._shape_check(given)):
            raise Declined(reason)
        results = self._predict(arrays)
        for fault, verdict in zip(
            self._interface.faults, results.get(self._interface.faults_name, ())
        ):
            if verdict:
                raise Declined(fault)
        outputs: dict[str | None, Array] = {}
        for port in self._interface.outputs:
            # A copy, since Core ML may use its buffer again.
            array = np.array(results[port.name], self._types[port.onnx_name], order="C")
            if self._is_half and array.dtype.kind == "f" and not np.isfinite(array).all():
                raise Declined(f"{port.onnx_name!r} is not finite, perhaps because of float16")
            outputs[port.onnx_name] = array.reshape(()) if port.is_scalar else array
        return [outputs[name] for name in self._results]

    def _checked(self, port: Input, array: Array) -> Array:
        if not array.size:
            raise Declined("Core ML has no empty tensors")
        if array.ndim != len(port.ranges) and (port.ranges or array.size != 1):
            raise Declined(f"{port.onnx_name!r} does not have rank {len(port.ranges)}")
        for axis, (size, (low, high)) in enumerate(zip(array.shape, port.ranges)):
            if not low <= size <= high:
                raise Declined(
                    f"axis {axis} of {port.onnx_name!r} is outside its range of {low} to {high}; "
                    "see the options batch_range, size_range, ranges and dynamic_shapes"
                )
        if port.limits:
            least, greatest = int(array.min()), int(array.max())
            for low, high, fault in port.limits:
                if least < low or greatest > high:
                    raise Declined(fault)
        if self._is_half and array.dtype.kind == "f":
            largest = np.abs(array).max()
            if np.isnan(largest) or (array.dtype == np.float32 and largest > _LARGEST_HALF):
                raise Declined(f"{port.onnx_name!r} holds NaN, or a value beyond float16")
        return array if port.ranges else array.reshape(1)

    def _predict(self, arrays: Sequence[Array]) -> Mapping[str, Array]:
        with self._lock:
            if self._model is None:
                raise Fail("The Core ML model is closed.")
            feed = {
                port.name: self._buffers.filled(port.name, array, port.dtype)
                for port, array in zip(self._interface.inputs, arrays)
            }
            try:
                return self._model.predict(feed)
            except RuntimeError as error:
                raise Declined(f"Core ML failed to predict: {sdk.brief(error)}") from None

    def close(self) -> None:
        self._model = self._shape_check = None
        self._buffers.close()
        if self._files:
            self._files.close()


class _ShapeCheck:
    """Why a call's shapes do not fit a flexible program. Each new set is worked out once."""

    def __init__(self, graph: ir.Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._deciding = {str(v.name): onnx_type(v) for v in shape_deciding_inputs(graph)}
        self._why_unfit = functools.lru_cache(_REMEMBERED_SHAPES)(self._work_out)

    def __call__(self, given: Mapping[Any, Array]) -> str | None:
        shapes = tuple((name, array.shape) for name, array in given.items())
        return self._why_unfit(shapes, tuple(given[name].tobytes() for name in self._deciding))

    def _work_out(self, sizes: tuple[Any, ...], data: tuple[bytes, ...]) -> str | None:
        shapes = dict(sizes)
        values = {
            name: np.frombuffer(raw, dtype).reshape(shapes[name])
            for (name, dtype), raw in zip(self._deciding.items(), data)
        }
        return fitting.why_unfit(self._graph, shapes, values, self._context)
