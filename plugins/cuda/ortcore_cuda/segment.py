"""Consecutive steps that are planned together, once for each set of input shapes."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array, Buffer, RunContext, Value, View
from ortcore_cuda.faults import FaultFlag
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.native.library import LibraryOutOfMemory, RoutineRefused
from ortcore_cuda.planning.expressions import Expression, Tensor, stored_or_self
from ortcore_cuda.planning.plan import GraphPlan, Plan
from ortcore_cuda.planning.trace import Trace
from ortcore_cuda.steps import Step

_MAX_PLANS = 128


class Segment:
    """`on_host` names the values that are NumPy arrays: their contents select the plan too."""

    def __init__(
        self,
        gpu: SessionGpu,
        steps: Sequence[Step],
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: Mapping[str, Array],
        on_host: Collection[str],
        fault: FaultFlag,
    ) -> None:
        self._gpu, self._fault = gpu, fault
        self._steps, self._inputs, self._outputs = steps, inputs, outputs
        self._constants, self._on_host = constants, on_host
        self._weights = {id(array) for array in constants.values()}
        needed = {name for step in steps for name in step.host_inputs}
        self._needs_host = [name in on_host or name in needed for name in inputs]
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        inputs = list(map(self._placed, inputs, self._needs_host))
        try:
            return self._run(inputs, run)
        except LibraryOutOfMemory:
            # The libraries allocate outside the pool, and cannot have its free blocks.
            self._gpu.memory.release_unused()
        try:
            return self._run(inputs, run)
        except LibraryOutOfMemory as error:
            raise self._gpu.memory.out_of_memory(str(error)) from None

    def _run(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        key = tuple(map(_signature, inputs))
        while True:
            plan = self._plan(key, inputs)
            self._fault.may_be_set |= plan.can_fault
            try:
                outputs = plan(inputs, run)
            except RoutineRefused as error:
                if plan.has_answered:
                    raise
                # A plan never writes to its inputs, so the next best algorithm can start over.
                del self._plans[key]
                error.retire()
            else:
                plan.has_answered = True
                return outputs

    def _placed(self, value: Value, needs_host: bool) -> Value:
        memory = self._gpu.memory
        if isinstance(value, np.ndarray):
            return value if needs_host else memory.upload(value)
        # Only a shape that depends on data is downloaded. It is the one reason to wait mid-run.
        return memory.download(value) if needs_host else memory.packed(value)

    def _plan(self, key: Hashable, inputs: Sequence[Value]) -> Plan:
        if key in self._plans:
            self._plans.move_to_end(key)
        else:
            self._plans[key] = self._traced(inputs)
            if len(self._plans) > _MAX_PLANS:
                self._plans.popitem(last=False)
        return self._plans[key]

    def _traced(self, inputs: Sequence[Value]) -> Plan:
        trace = Trace(self._gpu, self._weights, self._fault.address)
        views = [
            None if isinstance(x, np.ndarray) else View.packed(x.shape, x.dtype) for x in inputs
        ]
        values: dict[str | None, Any] = {None: None}
        values.update(self._constants.items())
        values.update((n, view or x.copy()) for n, view, x in zip(self._inputs, views, inputs))
        with np.errstate(all="ignore"):
            for step in self._steps:
                step.trace(trace, values)
        taken = {view.buffer for view in views if view}
        outputs = [
            _read_only(values[name])
            if name in self._on_host and isinstance(values[name], np.ndarray)
            else _whole_buffer(trace, values[name], taken)
            for name in self._outputs
        ]
        kind: Callable[..., Plan] = GraphPlan if self._gpu.options.enable_cuda_graph else Plan
        return kind(trace, views, outputs)

    def close(self) -> None:
        self._plans.clear()


def _signature(value: Value) -> Hashable:
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value.shape


def _read_only(array: Array) -> Array:
    """Every call with these shapes returns this same array."""
    array = array.view()
    array.flags.writeable = False
    return array


def _whole_buffer(trace: Trace, tensor: Tensor, taken: set[Buffer]) -> View:
    """The tensor as all of a buffer that is no input, weight or other output."""
    view = (
        trace.copy(tensor) if isinstance(stored_or_self(tensor), Expression) else trace.view(tensor)
    )
    is_whole = view.is_packed and view.size * view.dtype.itemsize == view.buffer.size
    if not is_whole or view.buffer in taken or view.buffer.array is not None:
        view = trace.copy(view)
    taken.add(view.buffer)
    return view
