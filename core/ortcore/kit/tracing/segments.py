"""Consecutive steps that are planned together, once for each set of input shapes."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from ortcore.contract.executable import RunContext
from ortcore.contract.types import Array, Value
from ortcore.graph.nodes import constant
from ortcore.kit.tracing.expressions import Expression, Tensor, stored_or_self
from ortcore.kit.tracing.steps import Step
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Buffer, View
from ortcore.runtime.schedule import Instruction, Schedule

Plan = TypeVar("Plan")

_MAX_PLANS = 128


class Stretch(NamedTuple):
    """The steps of a segment, and the values around them."""

    steps: Sequence[Step]
    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, Array]
    # The inputs and results of shape arithmetic.
    on_host: Collection[str]


class Segment(ABC, Generic[Plan]):
    """Traces a stretch of steps and keeps the plans. A device's subclass makes and runs them."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch = stretch
        needed = {name for step in stretch.steps for name in step.host_inputs}
        # Whether each input must be a NumPy array. The contents of those select the plan too.
        self.needs_host = [name in stretch.on_host or name in needed for name in stretch.inputs]
        self._weights = {id(array) for array in stretch.constants.values()}
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    @abstractmethod
    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        """Place the inputs as `needs_host` says, and run `plan_for` them."""

    @abstractmethod
    def new_trace(self, weights: Collection[int]) -> Trace: ...

    @abstractmethod
    def new_plan(
        self, trace: Any, inputs: Sequence[View | None], outputs: Sequence[View | Array]
    ) -> Plan:
        """`inputs` are packed, with None for each on the host.

        An output is a packed view of a whole buffer, or an array that the shapes alone decide.
        """

    def plan_for(self, inputs: Sequence[Value]) -> Plan:
        key = self._key(inputs)
        if key in self._plans:
            self._plans.move_to_end(key)
        else:
            self._plans[key] = self._traced(inputs)
            if len(self._plans) > _MAX_PLANS:
                self._plans.popitem(last=False)
        return self._plans[key]

    def forget_plan(self, inputs: Sequence[Value]) -> None:
        del self._plans[self._key(inputs)]

    def close(self) -> None:
        self._plans.clear()

    def _key(self, inputs: Sequence[Value]) -> Hashable:
        pairs = zip(inputs, self.needs_host)
        return tuple([(x.shape, x.tobytes()) if is_known else x.shape for x, is_known in pairs])

    def _traced(self, inputs: Sequence[Value]) -> Plan:
        trace, stretch = self.new_trace(self._weights), self.stretch
        views = [
            None if is_known else View.packed(x.shape, x.dtype)
            for x, is_known in zip(inputs, self.needs_host)
        ]
        values: dict[str | None, Any] = {None: None}
        values.update(stretch.constants.items())
        values.update((n, view or x.copy()) for n, view, x in zip(stretch.inputs, views, inputs))
        with np.errstate(all="ignore"):
            for step in stretch.steps:
                step.trace(trace, values)
        taken = {view.buffer for view in views if view}
        outputs = [
            _read_only(values[name])
            if name in stretch.on_host and isinstance(values[name], np.ndarray)
            else _whole_buffer(trace, values[name], taken)
            for name in stretch.outputs
        ]
        return self.new_plan(trace, views, outputs)


def schedule_steps(
    graph: ir.Graph,
    steps: Sequence[Step],
    on_host: Collection[str],
    segment: Callable[[Stretch], Segment[Any]],
    eager: Callable[[Step], Callable[..., Any]] = lambda step: step.function,
) -> Schedule:
    """A partition's steps as segments, with the function that `eager` gives for each other step."""
    inputs = [str(value.name) for value in graph.inputs]
    outputs = [str(value.name) for value in graph.outputs]
    constants: dict[str, Any] = {n: constant(value) for n, value in graph.initializers.items()}
    instructions, wanted = [], set(outputs)
    for run in reversed(list(_groups(steps, on_host))):
        if run[0].is_eager:
            instructions.append(Instruction(eager(run[0]), run[0].inputs, run[0].outputs))
        else:
            made = dict.fromkeys(name for step in run for name in step.outputs if name)
            read = dict.fromkeys(name for step in run for name in step.reads)
            taken = [name for name in read if name not in made and name not in constants]
            given = [name for name in made if name in wanted]
            planned = segment(Stretch(run, taken, given, constants, on_host))
            instructions.append(Instruction(planned, taken, given, takes_run=True))
        wanted.update(filter(None, instructions[-1].inputs))
    return Schedule(inputs, constants, instructions[::-1], outputs)


def _groups(steps: Sequence[Step], on_host: Collection[str]) -> Iterator[list[Step]]:
    """Split the steps around each eager one, and where a shape depends on the device's data."""
    run: list[Step] = []
    computed: set[str | None] = set()
    for step in steps:
        if run and (step.is_eager or run[0].is_eager or computed & {*step.host_inputs}):
            yield run
            run, computed = [], set()
        run.append(step)
        computed.update(name for name in step.outputs if name not in on_host)
    if run:
        yield run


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
