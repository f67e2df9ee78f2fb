"""Key-value caches that grow in place: an output that continues an input, in the same memory."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from ortcore.contract.executable import RunContext
from ortcore.contract.types import Value
from ortcore.graph.nodes import input_at
from ortcore.kit.sizes import present
from ortcore.kit.tracing.placement import reads_only_a_shape
from ortcore.kit.views import Ints, View

NewArray: TypeAlias = Callable[[Ints, Any], Value]

_ALL = slice(None)
_GROUP_QUERY = "com.microsoft", "GroupQueryAttention"
# The positions of each input, and of the output that continues it.
_CONTINUES = {
    ("", "Concat"): [(0, 0)],
    ("", "Attention"): [(4, 1), (5, 2)],
    ("com.microsoft", "MultiHeadAttention"): [(6, 1), (7, 2)],
    _GROUP_QUERY: [(3, 1), (4, 2)],
}
# A new room has at least so many positions, unless those would take more than so many bytes.
_FIRST_POSITIONS, _FIRST_BYTES = 1024, 2**23


class Cache(NamedTuple):
    """The names of an input and of the output that continues it."""

    past: str
    present: str
    # Whether the output may have the input's shape, so that a caller can bind one buffer to both.
    may_be_shared: bool


class Room(NamedTuple):
    """The memory of an input whose cache may grow in place."""

    # The shape of the array that the input is the start of. It is None until a plan has made one.
    shape: Ints | None
    # The output is the input's own array, and so cannot be longer.
    is_shared: bool = False


_NO_ROOM_YET = Room(None)


class Continuation(NamedTuple):
    """An output that is the start of an array of `room.shape`, which is all of `view.buffer`."""

    view: View
    room: Room
    # The one axis along which it may be shorter than that array.
    axis: int
    # The position of the input that has the array, or None if each call makes a new one.
    source: int | None = None


def caches_of(node: ir.Node) -> list[Cache]:
    """Those of the node's caches whose elements nothing else reads."""
    kind, found = (node.domain, node.op_type), []
    for read, written in _CONTINUES.get(kind, ()):
        past = input_at(node, read)
        if past is None or written >= len(node.outputs) or past.is_graph_output():
            continue
        readers = [use for use in past.uses() if not reads_only_a_shape(use.node)]
        if past.is_graph_input() and len(readers) == 1:
            found.append(
                Cache(str(past.name), str(node.outputs[written].name), kind == _GROUP_QUERY)
            )
    return found


def new_room(shape: Ints, axis: int, dtype: Any) -> Continuation:
    """Rooms grow by a half and a third in turn, so that copying costs a constant a position."""
    position_bytes = math.prod((*shape[:axis], *shape[axis + 1 :])) * dtype.itemsize
    length = max(min(_FIRST_POSITIONS, _FIRST_BYTES // int(position_bytes or 1)), 2)
    while length <= shape[axis]:
        step = 1 << (length.bit_length() - 2)
        length = (length // step + 1) * step
    whole = tuple(length if at == axis else int(size) for at, size in enumerate(shape))
    return Continuation(replace(View.packed(whole, dtype), shape=shape), Room(whole), axis)


class Rooms:
    """A segment's caches. The device's arrays must have NumPy's `base` and slices."""

    def __init__(
        self, caches: Iterable[Cache], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self._outputs = set(outputs)
        self._caches = {
            inputs.index(cache.past): cache
            for cache in caches
            if cache.past in inputs and cache.present in self._outputs
        }
        # By the name of the output that each array was made for, and the array's id.
        self._rooms: dict[tuple[str, int], Room] = {}

    def of(
        self, inputs: Sequence[Value], run: RunContext, is_usable: Callable[[Value], bool]
    ) -> dict[int, Room]:
        """By the position of the input. `is_usable` says if a plan can work in a bound buffer."""
        rooms: dict[int, Room] = {}
        may_share = bool(run.buffers) and run.buffers.keys() <= self._outputs
        for at, (past, output, may_be_shared) in self._caches.items():
            x: Any = inputs[at]
            if run.carried.get(output) == past:
                rooms[at] = self._rooms.get((output, id(x.base)), _NO_ROOM_YET)
            elif may_share and may_be_shared and run.buffers.get(output) is x and is_usable(x):
                rooms[at] = Room(inputs[at].shape, is_shared=True)
        return rooms

    def array_for(
        self, name: str, output: Continuation, inputs: Sequence[Value], new: NewArray
    ) -> Value:
        """The array that a call returns for that output."""
        view, room, axis, source = output
        if source is None:
            assert room.shape
            whole = new(room.shape, view.dtype)
            self._rooms[name, id(whole)] = room
            weakref.finalize(whole, self._rooms.pop, (name, id(whole)))
        elif room.is_shared:
            return inputs[source]
        else:
            whole = inputs[source].base
        return whole[(_ALL,) * axis + (slice(present(view.shape[axis])),)]
