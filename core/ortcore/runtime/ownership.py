"""Who may write which memory: outputs that the caller keeps, and buffers that the caller gives."""

import math
import mmap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ortcore.contract.errors import EPFail
from ortcore.contract.memory import Memory, Transfers
from ortcore.contract.types import Array, Value

# Up to this many arrays, comparing each pair is quicker than reading and sorting addresses.
_FEW = 6


def owned(outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """Host outputs as contiguous, writable arrays that share memory with nothing else."""
    results = list(outputs)
    seen = set(map(id, inputs))
    views: dict[int, Array] = {}
    for position, value in enumerate(outputs):
        if type(value) is np.ndarray:
            if id(value) in seen or not value.flags.carray:
                results[position] = value.copy()
            elif value.base is not None:
                views[position] = value
            seen.add(id(value))
        elif isinstance(value, list):
            is_maps = value and isinstance(value[0], dict)
            results[position] = list(value) if is_maps else [np.array(v, order="C") for v in value]
        elif isinstance(value, dict):
            results[position] = dict(value)
    if views:
        others = [value for value in results if type(value) is np.ndarray and value.base is None]
        for position in overlapping(views, [*others, *host_arrays(inputs)]):
            results[position] = views[position].copy()
    return results


def host_arrays(values: Iterable[Value]) -> Iterator[Array]:
    """The NumPy arrays among the values, those within sequences too."""
    for value in values:
        if type(value) is np.ndarray:
            yield value
        elif isinstance(value, list):
            yield from host_arrays(value)


def overlapping(
    tensors: Mapping[int, Value], others: Sequence[Value], memory: Memory | None = None
) -> list[int]:
    """The keys of the `tensors` that overlap one another or one of the `others`.

    All are in `memory`, or on the host.
    """
    keyed = [*tensors.items(), *[(-1, other) for other in others]]
    if memory is None and len(keyed) <= _FEW:
        return list(
            {
                key
                for key, tensor in tensors.items()
                for other_key, other in keyed
                if other_key != key and np.may_share_memory(tensor, other)
            }
        )
    if memory is None and _are_apart(tensors.values(), others):
        return []
    groups: list[list[int]] = []
    reach = 0
    for (start, end), key in sorted((_bounds(tensor, memory), key) for key, tensor in keyed):
        if start == end:
            continue
        if start >= reach:
            groups.append([])
        groups[-1].append(key)
        reach = max(reach, end)
    return [key for group in groups if len(group) > 1 for key in group if key != -1]


def _allocation(array: Array) -> int | None:
    """Tells the array's allocation from any other, more quickly than its address, if it can."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if array.flags.owndata:
        return id(array)
    base: object = array.base
    return id(base) if isinstance(base, mmap.mmap) else None


def _are_apart(arrays: Collection[Array], others: Sequence[Array]) -> bool:
    """Whether each of the `arrays` surely has an allocation to itself."""
    own, rest = set(map(_allocation, arrays)), set(map(_allocation, others))
    return len(own) == len(arrays) and None not in own | rest and own.isdisjoint(rest)


def _bounds(tensor: Value, memory: Memory | None) -> tuple[int, int]:
    if memory is None:
        return np.lib.array_utils.byte_bounds(tensor) if tensor.size else (0, 0)
    start, itemsize = memory.address(tensor), tensor.dtype.itemsize
    if not hasattr(tensor, "strides") or 0 in tensor.shape:
        return start, start + math.prod(tensor.shape) * itemsize
    reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides)]
    lowest = start + sum(reach for reach in reaches if reach < 0)
    return lowest, lowest + sum(map(abs, reaches)) + itemsize


def writable_buffers(
    buffers: Mapping[str, Value], inputs: Sequence[Value], transfers: Transfers
) -> Mapping[str, Value]:
    """The caller's output buffers as `RunContext.buffers` promises them, or else none."""
    device, *more = {transfers.locate(buffer) for buffer in buffers.values()}
    memory = transfers.memories.get(device)
    if more or not (memory or all(map(_is_writable, buffers.values()))):
        return {}
    nested = [item for value in inputs if isinstance(value, list) for item in value]
    here = memory.holds if memory else lambda value: type(value) is np.ndarray
    rest = dict(enumerate(filter(here, inputs)))
    # A decoder's buffers are mostly the very objects that it is fed.
    fed = {id(value): position for position, value in rest.items()}
    same = {name: b for name, b in buffers.items() if rest.pop(fed.get(id(b), -1), None) is b}
    try:
        places = {
            (_bounds(value, memory), value.shape, value.dtype): position
            for position, value in rest.items()
            if len(same) < len(buffers) and (_is_contiguous if memory else _is_writable)(value)
        }
        given = {
            name: b
            if name in same
            else rest.pop(places.get((_bounds(b, memory), b.shape, b.dtype), -1), b)
            for name, b in buffers.items()
        }
        others = [*rest.values(), *filter(here, nested)]
        clashes = overlapping(dict(enumerate(given.values())), others, memory)
    except EPFail:  # The device gives no addresses.
        return {}
    return {} if clashes else given


def _is_contiguous(tensor: Value) -> bool:
    """A device's array that has no flags is."""
    return getattr(getattr(tensor, "flags", None), "c_contiguous", True)


def _is_writable(buffer: Value) -> bool:
    return type(buffer) is np.ndarray and buffer.flags.carray and not buffer.dtype.hasobject
