"""Providers that stand for kinds of hardware. Each computes with the NumPy provider's kernels."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ortcore.api.memories import HOST_MEMORY
from ortcore.plugin import (
    Claim,
    CompileError,
    Declined,
    Device,
    Executable,
    Memory,
    Needs,
    Provider,
    ProviderOptions,
    Refusal,
    dims,
    static_shape,
)
from ortcore_numpy.provider import NumPyProvider

NUMPY = "NumPyExecutionProvider"


def fake(base=None, name=None, **attributes):
    """A fresh subclass, with its own `events` log."""
    base = base or Fake
    return type(base.__name__, (base,), {"name": name or base.name, "events": [], **attributes})


def count(provider, event):
    return sum(name == event for name, _ in provider.events)


def layout(session):
    """Each partition as its provider's name without the suffix, and its operators."""
    return [
        (part.provider.removesuffix("ExecutionProvider"), [node.op_type for node in part.nodes])
        for part in session.explain().partitions
    ]


class FakeExecutable(Executable):
    def __init__(self, provider, inner):
        self.provider, self.inner, self.closed = provider, inner, False

    def __call__(self, inputs, run):
        assert not self.closed
        self.provider.events.append(("call", None))
        return self.provider.execute(self.inner, inputs, run)

    def close(self):
        self.closed = True
        self.provider.events.append(("close", None))


@dataclass(frozen=True, kw_only=True)
class FakeOptions(ProviderOptions):
    level: int = 0


class Fake(Provider):
    """Takes what NumPy can, or of that only the `ops` or the `node_names` given."""

    name = "FakeExecutionProvider"
    Options = FakeOptions
    events: ClassVar[list] = []
    ops = None
    node_names = None

    def __init__(self, options):
        super().__init__(options)
        self.numpy = NumPyProvider(NumPyProvider.Options())

    def refuses(self, node):
        if self.ops is not None and node.op_type not in self.ops:
            return f"{node.op_type} is not on the list"
        if self.node_names is not None and node.name not in self.node_names:
            return "the node is not on the list"
        found = self.numpy.kernels.find(node)
        return found.detail if isinstance(found, Refusal) else None

    def claim(self, graph, free, context):
        for node in free:
            reason = self.refuses(node)
            yield Refusal(node, "operator", reason) if reason else Claim(node)

    def compile(self, part, context):
        self.events.append(("compile", [dims(value) for value in part.graph.inputs]))
        return FakeExecutable(self, self.numpy.compile(part, context))

    def execute(self, inner, inputs, run):
        return inner(inputs, run)


class DeviceArray:
    """Not an ndarray, so a missing copy fails loudly."""

    def __init__(self, array, device):
        self.hidden, self.on, self.shape, self.dtype = array, device, array.shape, array.dtype


class FakeMemory(Memory):
    def __init__(self, device, events):
        self.device, self.events = device, events

    def holds(self, tensor):
        return isinstance(tensor, DeviceArray) and tensor.on == self.device

    def upload(self, array):
        assert isinstance(array, np.ndarray)
        self.events.append(("upload", array.shape))
        return DeviceArray(array.copy(), self.device)

    def download(self, tensor):
        self.events.append(("download", tensor.shape))
        return tensor.hidden.copy()


class SecondDevice(Fake):
    name = "DeviceExecutionProvider"
    device = "fake"
    key = Device("fake")

    def __init__(self, options):
        super().__init__(options)
        self.memory = FakeMemory(self.key, self.events)

    def execute(self, inner, inputs, run):
        assert all(map(self.memory.holds, inputs))
        outputs = inner([value.hidden for value in inputs], run)
        return [DeviceArray(array, self.key) for array in outputs]


class FullMemory(FakeMemory):
    def empty(self, shape, dtype):
        return DeviceArray(np.empty(shape, dtype), self.device)

    def copy_into(self, target, source):
        target.hidden[...] = source.hidden if self.holds(source) else source

    def address(self, tensor):
        return tensor.hidden.ctypes.data

    def from_pointer(self, address, shape, dtype):
        return DeviceArray(HOST_MEMORY.from_pointer(address, shape, dtype), self.device)


class FullDevice(SecondDevice):
    def __init__(self, options):
        super().__init__(options)
        self.memory = self.memory_for(self.key)

    @classmethod
    def memory_for(cls, device):
        return FullMemory(device, cls.events) if device == cls.key else None


class FixedShapes(Fake):
    name = "FixedExecutionProvider"
    needs = Needs.SHAPES
    max_variants = 2

    def refuses(self, node):
        if any(0 in (dims(value) or ()) for value in node.inputs):
            return "an input is empty"
        return super().refuses(node)

    def compile(self, part, context):
        assert all(static_shape(v) is not None for node in part.graph for v in node.outputs)
        return super().compile(part, context)


class KnownRanks(Fake):
    name = "RanksExecutionProvider"
    needs = Needs.RANKS

    def compile(self, part, context):
        assert all(dims(value) is not None for value in part.graph.inputs)
        return super().compile(part, context)


class FailingCompiler(Fake):
    """Fails on a partition that has a `broken` operator, and if `blames` says which node."""

    name = "FailingExecutionProvider"
    broken = ("Relu",)
    blames = False

    def compile(self, part, context):
        if culprits := [node for node in part.graph if node.op_type in self.broken]:
            part.graph.outputs.clear()  # The copy is the provider's to spoil.
            raise CompileError("out of registers", culprits[:1] if self.blames else ())
        return super().compile(part, context)


class HidesItsBug(Fake):
    """Wraps the `bug` that it meets in its `place`, "compile" or "call", as a refusal."""

    bug = TypeError
    place = "compile"

    def _meet(self, place, refusal):
        try:
            if place == self.place:
                raise self.bug("oops")
        except self.bug:
            raise refusal("not today") from None

    def compile(self, part, context):
        self._meet("compile", CompileError)
        return super().compile(part, context)

    def execute(self, inner, inputs, run):
        self._meet("call", Declined)
        return inner(inputs, run)


class Picky(Fake):
    name = "PickyExecutionProvider"

    def execute(self, inner, inputs, run):
        if any((np.abs(value) > 100).any() for value in inputs):
            raise Declined("a value is over 100")
        return inner(inputs, run)


class InPlace(Fake):
    """Fills given buffers, and appends in place for a carried Concat along the first axis."""

    name = "InPlaceExecutionProvider"

    def compile(self, part, context):
        graph = part.graph
        grown = {
            node.outputs[0].name: node.inputs[0].name
            for node in graph
            if node.op_type == "Concat" and node.attributes.get_int("axis") == 0
        }
        names = [[value.name for value in side] for side in (graph.inputs, graph.outputs)]
        return _InPlaceExecutable(super().compile(part, context), *names, grown, self.events)


class _Spare(np.ndarray):
    """Rows with room to grow, for one `output`."""


class _InPlaceExecutable(Executable):
    def __init__(self, inner, inputs, outputs, grown, events):
        self.inner, self.inputs, self.outputs = inner, inputs, outputs
        self.grown, self.events = grown, events

    def __call__(self, inputs, run):
        fed = dict(zip(self.inputs, inputs))
        results = {name: v.copy() for name, v in zip(self.outputs, self.inner(inputs, run))}
        for name in results.keys() & self.grown.keys():
            if run.carried.get(name) == self.grown[name] and self.grown[name] in fed:
                results[name] = self._append(name, fed[self.grown[name]], results[name])
        buffers = {name: run.buffers[name] for name in results if name in run.buffers}
        if all(
            (b.shape, b.dtype) == (results[n].shape, results[n].dtype) for n, b in buffers.items()
        ):
            for name, buffer in buffers.items():
                self.events.append(("filled", any(buffer is value for value in inputs)))
                buffer[...] = results[name]
                results[name] = buffer
        return list(results.values())

    def _append(self, name, past, present):
        spare = past.base
        if isinstance(spare, _Spare) and spare.output == name and len(present) <= len(spare):
            self.events.append(("appended", len(past)))
            spare[len(past) : len(present)] = present[len(past) :]
        else:
            spare = _Spare((2 * len(present) + 1, *present.shape[1:]), present.dtype)
            spare.output, spare[: len(present)] = name, present
        return np.ndarray(present.shape, present.dtype, spare)
