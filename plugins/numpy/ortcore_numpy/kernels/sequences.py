"""Sequences, which are lists that no kernel changes, and optionals, which are a value or None."""

from typing import Any

import numpy as np

from ortcore.plugin import Array, Value, check_choice, checked_axis, integers, split_by_sizes
from ortcore_numpy.arrays import check_same_type, namespace, scalar
from ortcore_numpy.table import register


def _position(sequence: list[Array], position: Array | None, last: int) -> int:
    """Counted from the front, and at most `last`, which is also the default."""
    at = last if position is None else scalar(position, "position")
    if not -len(sequence) <= at <= last:
        raise IndexError(f"position {at} is out of range for a sequence of {len(sequence)}")
    return at + len(sequence) if at < 0 else at


@register("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[Array]:
    return []


@register("SequenceConstruct")
def sequence_construct(*tensors: Array) -> list[Array]:
    check_same_type(*tensors)
    return list(tensors)


@register("SequenceLength")
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@register("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(sequence, position, len(sequence) - 1)]


@register("SequenceInsert")
def sequence_insert(sequence: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    check_same_type(x, *sequence[:1])
    at = _position(sequence, position, len(sequence))
    return [*sequence[:at], x, *sequence[at:]]


@register("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    at = _position(sequence, position, len(sequence) - 1)
    return [*sequence[:at], *sequence[at + 1 :]]


@register("SplitToSequence")
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = checked_axis(axis, x.ndim)
    length = x.shape[axis]
    if split is None:
        parts = split_by_sizes(x, [1] * length, axis)
        return parts if keepdims else [part.squeeze(axis) for part in parts]
    if split.ndim:
        return split_by_sizes(x, integers(split), axis)
    if (size := split.item()) < 1:
        raise ValueError(f"split must be positive, not {size}")
    return split_by_sizes(x, [min(size, length - at) for at in range(0, length, size)], axis)


@register("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    check_choice("new_axis", new_axis, 0, 1)
    if not sequence:
        raise ValueError("the sequence is empty")
    xp, axis = namespace(sequence[0]), checked_axis(axis, sequence[0].ndim + new_axis)
    return xp.stack(sequence, axis) if new_axis else xp.concatenate(sequence, axis)


@register("Optional")
def optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@register("OptionalHasElement")
def optional_has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@register("OptionalGetElement")
def optional_get_element(x: Value) -> Value:
    if x is None:
        raise ValueError("the optional has no element")
    return x
