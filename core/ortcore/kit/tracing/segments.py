"""Consecutive steps that are planned together, once for a set of input shapes or for many."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ortcore.contract.errors import OrtcoreError
from ortcore.contract.executable import RunContext
from ortcore.contract.types import Array, Value
from ortcore.kit.sizes import present, varies
from ortcore.kit.tracing.caches import Continuation, NewArray, Room, Rooms
from ortcore.kit.tracing.expressions import HOST_TENSORS, Expression, Tensor, stored_or_self
from ortcore.kit.tracing.launches import buffer_users, needed_launches
from ortcore.kit.tracing.plan_cache import Growth, PlanCache, Signature
from ortcore.kit.tracing.shape_arithmetic import SizeArray, array_of
from ortcore.kit.tracing.steps import Step
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Buffer, View

Plan = TypeVar("Plan")
# A packed view of a whole buffer, a cache, or an array that the shapes alone decide.
Output: TypeAlias = View | Continuation | Array | SizeArray

# The most elements of an input on the host that are looked at for a length.
_MAX_NUMBERS = 64
# At a plan's greatest length, the tensors that vary may take this much more than twice their size.
_SPARE_BYTES = 2**26


class Stretch(NamedTuple):
    """The steps of a segment, and the values around them."""

    steps: Sequence[Step]
    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, Array]
    # The inputs and results of shape arithmetic.
    on_host: Collection[str]


class _Traced(NamedTuple):
    trace: Trace
    inputs: Sequence[View | None]
    outputs: Sequence[Output]


class Segment(ABC, Generic[Plan]):
    """Traces a stretch of steps and keeps the plans. A device's subclass makes and runs them."""

    # Whether its traces and plans can work with a `Size` in place of an integer.
    serves_many_lengths = False

    def __init__(self, stretch: Stretch) -> None:
        self.stretch = stretch
        needed = {name for step in stretch.steps for name in step.host_inputs}
        # Whether each input must be a NumPy array. The contents of those select the plan too.
        self.needs_host = [name in stretch.on_host or name in needed for name in stretch.inputs]
        caches = (cache for step in stretch.steps for cache in step.caches)
        self.rooms = Rooms(caches, stretch.inputs, stretch.outputs)
        # Set by a call that works in a buffer which the caller bound as an input and an output.
        self.has_overwritten = False
        self._weights = {id(array) for array in stretch.constants.values()}
        self._plans = PlanCache[Plan]()

    @abstractmethod
    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        """Place the inputs as `needs_host` says, and run `plan_for` them."""

    @abstractmethod
    def new_trace(self, weights: Collection[int]) -> Trace: ...

    @abstractmethod
    def new_plan(self, trace: Any, inputs: Sequence[View | None], outputs: Sequence[Any]) -> Plan:
        """`inputs` has None for each on the host. The others are packed, unless they have a room.

        Each output is an `Output`, and is a `View` or a NumPy array unless the device has asked for
        many lengths or has given rooms.
        """

    def plan_for(
        self, inputs: Sequence[Value], rooms: Mapping[int, Room] = MappingProxyType({})
    ) -> Plan:
        """This call's length becomes the plan's present one. `self.rooms.of` gives `rooms`."""
        signature = self._signature(inputs, rooms)
        if (plan := self._plans.find(signature)) is not None:
            return plan
        growth = self._plans.growth(signature) if self.serves_many_lengths else None
        traced = growth and self._traced_for_many(inputs, rooms, growth)
        plan = self.new_plan(*(traced or self._traced(inputs, rooms, signature.numbers)))
        self._plans.add(signature, plan, growth if traced else None)
        return plan

    def new_outputs(
        self, outputs: Sequence[Output], inputs: Sequence[Value], new: NewArray
    ) -> list[Value]:
        """The arrays for a plan to write and a call to return. `new(shape, dtype)` makes one."""
        arrays = []
        for name, output in zip(self.stretch.outputs, outputs):
            if isinstance(output, Continuation):
                arrays.append(self.rooms.array_for(name, output, inputs, new))
            elif isinstance(output, View):
                arrays.append(new(tuple(map(present, output.shape)), output.dtype))
            else:
                arrays.append(output.at_present_length() if type(output) is SizeArray else output)
        return arrays

    def fit_buffers(self, arrays: Sequence[Value], run: RunContext) -> bool:
        """Whether each bound buffer suits its output. If not, the call must go without rooms."""
        given = dict(zip(self.stretch.outputs, arrays))
        pairs = ((buffer, given[name]) for name, buffer in run.buffers.items())
        return all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)

    def forget_plan(self, plan: Plan) -> None:
        self._plans.forget(plan)

    def close(self) -> None:
        self._plans = PlanCache()

    def _signature(self, inputs: Sequence[Value], rooms: Mapping[int, Room]) -> Signature:
        form: list[Any] = [*rooms.items()]
        numbers: list[int] = []
        for x, is_known in zip(inputs, self.needs_host):
            if not is_known:
                numbers += (shape := x.shape)
                form.append(len(shape))
            elif _may_hold_a_length(x):
                numbers += x.ravel().tolist()
                form.append(x.shape)
            else:
                form.append((x.shape, x.tobytes()))
        return Signature(tuple(form), tuple(numbers))

    def _traced_for_many(
        self, inputs: Sequence[Value], rooms: Mapping[int, Room], growth: Growth
    ) -> _Traced | None:
        """None if it would serve one length alone. Any error is left to the trace for that one."""
        with contextlib.suppress(OrtcoreError):
            traced = self._traced(inputs, rooms, growth.numbers(growth.lengths.length))
            size = _varying_bytes(traced)
            if size <= 2 * present(size) + _SPARE_BYTES and varies(growth.lengths.length):
                return traced
        return None

    def _traced(
        self, inputs: Sequence[Value], rooms: Mapping[int, Room], numbers: Sequence[Any]
    ) -> _Traced:
        """`numbers` are those of the signature, or sizes in their place."""
        trace, stretch = self.new_trace(self._weights), self.stretch
        given = self._described(inputs, rooms, iter(numbers))
        trace.rooms = {given[at].buffer: (at, rooms[at]) for at in rooms if not self.needs_host[at]}
        values: dict[Any, Any] = {
            None: None,
            **stretch.constants,
            **dict(zip(stretch.inputs, given)),
        }
        views = [None if known else x for x, known in zip(given, self.needs_host)]
        with np.errstate(all="ignore"):
            for step in stretch.steps:
                step.trace(trace, values)
        taken = {view.buffer for view in views if view}
        caches = {cache.present for step in stretch.steps for cache in step.caches}
        outputs: list[Output] = []
        for name in stretch.outputs:
            value = values[name]
            if name in stretch.on_host and isinstance(value, HOST_TENSORS):
                outputs.append(value if isinstance(value, SizeArray) else _read_only(value))
            elif name in caches and isinstance(value, View) and value.buffer in trace.continuations:
                outputs.append(trace.continuations[value.buffer])
            else:
                outputs.append(_whole_buffer(trace, value, taken))
        return _Traced(trace, views, outputs)

    def _described(
        self, inputs: Sequence[Value], rooms: Mapping[int, Room], numbers: Iterator[Any]
    ) -> list[Any]:
        """The inputs as a trace's tensors. They take their numbers in the signature's order."""
        tensors = []
        for at, x in enumerate(inputs):
            if not self.needs_host[at]:
                shape = tuple(itertools.islice(numbers, len(x.shape)))
                whole = rooms[at].shape if at in rooms else None
                tensors.append(replace(View.packed(whole or shape, x.dtype), shape=shape))
            elif _may_hold_a_length(x):
                tensors.append(array_of([*itertools.islice(numbers, x.size)], x.shape, x.dtype))
            else:
                tensors.append(x.copy())
        return tensors


def _may_hold_a_length(array: Array) -> bool:
    return array.dtype.kind == "i" and array.size <= _MAX_NUMBERS


def output_views(outputs: Sequence[Output]) -> dict[int, View]:
    """The outputs that are on the device, by position."""
    views = (output.view if isinstance(output, Continuation) else output for output in outputs)
    return {at: view for at, view in enumerate(views) if isinstance(view, View)}


def _varying_bytes(traced: _Traced) -> Any:
    results = [view.buffer for view in output_views(traced.outputs).values()]
    buffers = buffer_users(needed_launches(traced.trace.launches, results))
    sizes = {id(buffer.size): buffer.size for buffer in buffers if varies(buffer.size)}
    counts = Counter(id(buffer.size) for buffer in buffers)
    return sum(size * counts[key] for key, size in sizes.items())


def _read_only(array: Array) -> Array:
    """Every call with these shapes returns this same array."""
    array = array.view()
    array.flags.writeable = False
    return array


def _whole_buffer(trace: Trace, tensor: Tensor, taken: set[Buffer]) -> View:
    """The tensor as all of a buffer that is no input, weight, cache or other output."""
    view = (
        trace.copy(tensor) if isinstance(stored_or_self(tensor), Expression) else trace.view(tensor)
    )
    is_whole = view.is_packed and view.size * view.dtype.itemsize == view.buffer.size
    is_taken = view.buffer in taken or view.buffer in trace.continuations
    if not is_whole or is_taken or view.buffer.array is not None:
        view = trace.copy(view)
    taken.add(view.buffer)
    return view
