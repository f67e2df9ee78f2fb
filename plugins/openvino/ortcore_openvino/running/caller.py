"""Calling one compiled model: its checks, its requests and their buffers."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array, Declined, RunContext
from ortcore_openvino import sdk
from ortcore_openvino.building.checks import CLAMP, Remedy
from ortcore_openvino.building.magnitudes import HUGE
from ortcore_openvino.building.shapes import END
from ortcore_openvino.running.compiled import CompiledModel, releasing
from ortcore_openvino.running.profile import report_nodes

# Up to this size, a copy costs less than wrapping the array and binding it.
_COPY_UP_TO_BYTES = 2**16
# Up to this size, Python finds the extremes sooner than NumPy starts to.
_LIST_UP_TO = 24
# A longer dot product might wake the threads of BLAS, which would then spin beside OpenVINO's.
_DOT_UP_TO = 2**13


class Alarm(Declined):
    """A condition of the compiled model does not hold for this call."""

    def __init__(self, reason: str, remedy: str = Remedy.DECLINE) -> None:
        super().__init__(reason)
        self.remedy = remedy


class _Request:
    """An OpenVINO request with its small fixed-size inputs and outputs bound once."""

    def __init__(self, compiled: CompiledModel) -> None:
        self.compiled = compiled
        self._tensor = sdk.openvino().Tensor
        self.request = request = compiled.model.create_infer_request()
        # The base class's method, without the Python layer that inspects its arguments.
        self._infer = functools.partial(sdk.openvino()._pyopenvino.InferRequest.infer, request)
        self._copied: list[tuple[int, Array]] = []
        self._bound: list[tuple[int, int]] = []
        for index, position in enumerate(compiled.manifest.inputs):
            if _is_small(compiled.model.input(index)):
                self._copied.append((position, request.get_input_tensor(index).data))
            else:
                self._bound.append((position, index))
        for index, table in enumerate(compiled.table_arrays, len(compiled.manifest.inputs)):
            request.set_input_tensor(index, self._tensor(sdk.shareable(table), True))
        self._fresh = [
            (index, tuple(port.get_shape()), port.get_element_type().to_dtype())
            for index, port in enumerate(compiled.model.outputs)
            if port.get_partial_shape().is_static and not _is_small(port)
        ]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        request, wrap = self.request, self._tensor
        for position, buffer in self._copied:
            buffer[...] = inputs[position]
        held = []
        for position, index in self._bound:
            array = inputs[position]
            if not 0 < array.size <= END and max(array.shape) > END:
                raise Alarm("the size of an input does not fit 32 bits")
            array = sdk.shareable(array)
            held.append(array)
            request.set_input_tensor(index, wrap(array, bool(array.size)))
        if not self._fresh:
            return list(self._infer({}, False, False).values())
        fresh = {index: np.empty(shape, dtype) for index, shape, dtype in self._fresh}
        for index, array in fresh.items():
            request.set_output_tensor(index, wrap(array, True))
        views = self._infer({}, True, False).values()
        return [fresh[at] if at in fresh else view.copy() for at, view in enumerate(views)]


def _is_small(port: Any) -> bool:
    return port.get_partial_shape().is_static and (
        math.prod(port.get_shape()) * port.get_element_type().size <= _COPY_UP_TO_BYTES
    )


def _extremes(array: Array) -> list[int]:
    return [int(np.minimum.reduce(array, None)), int(np.maximum.reduce(array, None))]


def _is_moderate(array: Array) -> bool:
    """Finite, and below `HUGE`, whose square overflows."""
    if array.size <= _DOT_UP_TO and array.itemsize == 4:
        return bool(np.vdot(array, array) < math.inf)
    return bool(float(array.min(initial=0)) > -HUGE and float(array.max(initial=0)) < HUGE)


class Caller:
    """Thread-safe: each call in progress has a request of its own."""

    def __init__(self, compiled: CompiledModel, *, profiling: bool = False) -> None:
        self.compiled = compiled
        conditions = compiled.manifest.conditions
        self._limits, self._finite = conditions.limits, conditions.finite
        self._alarms = conditions.alarms
        self._profiling = profiling
        self._idle: list[_Request] = []
        # A run that fails halfway leaves stale shapes in the model, which later runs would trust.
        self._corrupted: CompiledModel | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> list[Array]:
        for position, low, high, reason in self._limits:
            array = inputs[position]
            items = array.ravel().tolist() if array.size <= _LIST_UP_TO else _extremes(array)
            if items and (min(items) < low or max(items) > high):
                if reason != CLAMP:
                    raise Alarm(reason)
                inputs = [*inputs[:position], np.clip(array, low, high), *inputs[position + 1 :]]
        for position in self._finite:
            if not _is_moderate(inputs[position]):
                raise Alarm("an input is not finite", Remedy.KEEP_NAN)
        start = time.perf_counter_ns() if self._profiling else 0
        try:
            request, is_new = self._idle.pop(), False
        except IndexError:
            request, is_new = self._new_request(), True
        try:
            if is_new:
                with releasing(self.compiled.sources):
                    outputs = request(inputs)
            else:
                outputs = request(inputs)
        except RuntimeError as error:
            self._mark_corrupted(request.compiled)
            raise Alarm(f"OpenVINO failed: {sdk.brief(error)}") from None
        if request.compiled is not self.compiled or self._corrupted:  # By another thread's call.
            return self(inputs, run)
        if start and run.observer:
            report_nodes(request.request, self.compiled.manifest.nodes, start, run.observer)
        self._idle.append(request)
        if self._alarms and 1 in (verdicts := outputs.pop().tobytes()):
            raised = [alarm for alarm, verdict in zip(self._alarms, verdicts) if verdict]
            # A wrong branch or an unexpected NaN may have set off the others.
            remedy, reason = min(raised, key=lambda alarm: alarm[0] == Remedy.DECLINE)
            raise Alarm(reason, remedy)
        return outputs

    def _mark_corrupted(self, compiled: CompiledModel) -> None:
        with self._lock:
            if compiled is self.compiled:
                self._corrupted, self._idle = compiled, []

    def _new_request(self) -> _Request:
        with self._lock:
            try:
                if self._corrupted:
                    model = self._corrupted.reload()
                    self.compiled = dataclasses.replace(self._corrupted, model=model)
                    self._corrupted = None
                return _Request(self.compiled)
            except RuntimeError as error:
                raise Alarm(f"OpenVINO failed: {sdk.brief(error)}") from None
