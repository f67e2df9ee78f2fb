"""Axes that only a call names. Each axis has a flag, a size that is 1 if it is named or else 0."""

from collections.abc import Sequence

from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim


def is_axis(named: Dim, axis: int, rank: int) -> Dim:
    return sizes.sealed(sizes.equal(named, axis) + sizes.equal(named, axis - rank))


def axis_flags(p: Program, named: Sequence[Dim], rank: int) -> list[Dim]:
    """Requires the axes to be distinct and in range."""
    counts = [sum(is_axis(one, axis, rank) for one in named) for axis in range(rank)]
    flags = [sizes.less(0, count) for count in counts]
    p.same(sum(flags), len(named), "its axes repeat or are out of range")
    return flags


def _nth_unflagged(flags: Sequence[Dim], axis: int, n: int, size: Dim) -> Dim:
    """`size` if `axis` is the nth without a flag, or else 0."""
    is_it = sizes.equal(flags[axis], 0) * sizes.equal(sum(flags[:axis]), axis - n)
    return sizes.select(is_it, size, 0)


def without_flagged(shape: Sequence[Dim], flags: Sequence[Dim], count: int) -> list[Dim]:
    """The shape less its `count` flagged axes."""
    return [
        sum(_nth_unflagged(flags, axis, n, shape[axis]) for axis in range(n, n + count + 1))
        for n in range(len(shape) - count)
    ]


def with_flagged(shape: Sequence[Dim], flags: Sequence[Dim]) -> list[Dim]:
    """A size for each flag: 1 where it is set, and the shape's sizes elsewhere."""
    return [
        flag + sum(_nth_unflagged(flags, axis, n, size) for n, size in enumerate(shape))
        for axis, flag in enumerate(flags)
    ]
