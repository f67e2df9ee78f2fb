"""Launching attention's kernels. Each call's sizes choose between the two paths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ortcore_native.kernels.attention import few, many
from ortcore_native.kernels.attention.definition import BLOCK, KEEP_NAN, ZERO_IF_BLIND
from ortcore_native.kernels.elementwise import Expression
from ortcore_native.language import F32
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Atom, Dim, Size
from ortcore_native.lowering.tensors import Shape, Tensor, View
from ortcore_native.operators.attention.caches import Cache
from ortcore_native.operators.attention.heads import (
    check_floats,
    check_shape,
    dense,
    new_heads,
    strided,
)
from ortcore_native.operators.attention.scores import scoring_of
from ortcore_native.runtime.layout import Header, Op

# Farther than any key can be.
_UNLIMITED = 2**60
# Smaller tasks copy the keys more often, so they are made only to give each thread this many.
_TASKS_A_THREAD = 6


class Band(NamedTuple):
    """See the kernels' `Band`. The vectors are of int64, and a reach of -1 has no limit."""

    starts: View
    ends: View
    left: int = -1
    right: Dim = -1
    clamps: bool = False

    @property
    def reaches(self) -> list[Dim]:
        limited = [sizes.minimum(reach, _UNLIMITED) for reach in (self.left, self.right)]
        return [_UNLIMITED if reach == -1 else reach for reach in limited]

    def arguments(self) -> list[Any]:
        return [*strided(self.starts), *strided(self.ends), *self.reaches, int(self.clamps)]


def grouped(p: Program, q: View, k: View, v: View) -> list[View]:
    """The operands, checked against each other, with equal sizes written alike."""
    check_floats(q, k, v)
    check_shape(p, "the query", q, None, None, None, None)
    batch, heads, _, size = q.shape
    check_shape(p, "the key", k, batch, None, None, size)
    check_shape(p, "the value", v, batch, *k.shape[1:3], None)
    reason = "the query's heads cannot share the key's evenly"
    p.require(sizes.less(0, k.shape[1]), reason)
    p.same(heads // k.shape[1] * k.shape[1], heads, reason)
    shared = (batch, *k.shape[1:3])
    return [
        q,
        k.restrided((*shared, size), k.strides),
        v.restrided((*shared, v.shape[3]), v.strides),
    ]


def attend(p: Program, q: View, k: View, v: View, scores: Tensor, **options: Any) -> View:
    """As `launch`, for `scores` that are a formula of `scaled_products(q, k)`."""
    scoring = scoring_of(scores)
    assert scoring is not None
    operands = [p.view(x).broadcast_to(scores.shape) for x in scoring.operands]
    return launch(p, q, k, v, scoring.expression, operands, **options)


def launch(
    p: Program,
    q: View,
    k: View,
    v: View,
    expression: Expression,
    operands: Sequence[View],
    *,
    on_nan: int = KEEP_NAN,
    band: Band | None = None,
    sinks: View | None = None,
    caches: Sequence[Cache] = (),
) -> View:
    """The result, from `new_heads`. `q`, `k` and `v` must have been through `grouped`.

    Args:
        operands: the expression's other inputs, each with the shape of the scores.
        caches: those of which `k` and `v` are the start. They are completed here.
    """
    q, k, v = (dense(p, x) for x in (q, k, v))
    (batch, query_heads, queries, size), (_, heads, keys, value_size) = q.shape, v.shape
    group = query_heads // heads
    height = _height(group)
    # A pass of the path for few queries costs about (height + 3) / 21 of the other path's tile.
    is_few = sizes.less(queries * sizes.ceil_div(group, height) * (height + 3), 22)
    for cache in caches:
        cache.carry_over(p, copies=sizes.either(1 - is_few, sizes.less(keys, cache.last_start)))
    call = _Call(
        [q, k, v, new_heads(p, (batch, query_heads, queries, value_size), v)],
        expression,
        [_stepping_by_key(p, x) for x in operands],
        (heads, group, queries, keys, size, value_size),
        band and band.arguments(),
        sinks,
        # A sum over no keys is zero.
        sizes.select(sizes.equal(keys, 0), ZERO_IF_BLIND, on_nan),
    )
    if is_few != 0:
        _launch_few(p, call, is_few, height, caches)
    if is_few != 1:
        _launch_many(p, call, 1 - is_few)
    return call.tensors[3]


class _Call(NamedTuple):
    tensors: list[View]
    expression: Expression
    operands: list[View]
    extent: Shape
    limits: list[Any] | None
    sinks: View | None
    on_nan: Dim


def _height(group: Dim) -> int:
    if not isinstance(group, int):
        return 1
    passes = -(-group // few.MAX_HEIGHT)
    return -(-group // passes) if group else 1


def _is_zero_or_one(step: Dim) -> bool:
    """Provably, as is the stride of a dense axis that may have been broadcast once or more."""
    if isinstance(step, int):
        return step in (0, 1)
    if len(step.terms) > 1:
        return isinstance(other := 1 - step, Size) and _is_test(other.atom)
    ((atoms, factor),) = step.terms.items()
    return factor == 1 and all(
        _is_test(atom) or (atom.op is Op.MOVE and _is_zero_or_one(atom.operands[0]))
        for atom in atoms
    )


def _is_test(atom: Atom | None) -> bool:
    return atom is not None and atom.op in (Op.EQUAL, Op.LESS)


def _stepping_by_key(p: Program, x: View) -> View:
    """With a stride of 0 or 1 along the keys."""
    step = x.strides[-1]
    if x.shape[-1] == 1:
        return x.restrided(x.shape, (*x.strides[:-1], 0))
    if _is_zero_or_one(step):
        return x
    own = tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides))
    # Layers share their relative positions' bias.
    key = _stepping_by_key, x.buffer, x.dtype, x.offset, own, x.strides
    return p.once(key, lambda: p.packed(x.restrided(own, x.strides))).broadcast_to(x.shape)


def _varies(x: View, group: Dim) -> many.Varies:
    batch, head, query, key = (stride != 0 and n != 1 for n, stride in zip(x.shape, x.strides))
    if query or (head and group != 1):
        return "by query"
    return "by key" if batch or head or key else "never"


def _known(*numbers: Dim) -> tuple[int | None, ...]:
    return tuple(n if isinstance(n, int) else None for n in numbers)


def _launch_many(p: Program, call: _Call, when: Dim) -> None:
    heads, group, queries, keys, size, value_size = call.extent
    matrices, rows = sizes.sealed(call.tensors[0].shape[0] * heads), sizes.sealed(queries * group)
    width = many.tile_rows(p.target)
    wanted = sizes.ceil_div(_TASKS_A_THREAD * p.header(Header.THREADS), sizes.maximum(matrices, 1))
    pieces = sizes.maximum(wanted, sizes.ceil_div(rows, many.TASK_ROWS))
    task_rows = sizes.maximum(sizes.ceil_div(rows, pieces * width), 2) * width
    p.launch(
        many.attend_many,
        [*map(strided, call.tensors)],
        [*map(strided, call.operands)],
        call.extent,
        call.limits,
        call.sinks,
        task_rows,
        call.on_nan,
        tasks=matrices * sizes.ceil_div(rows, task_rows) * when,
        work=matrices * rows * sizes.sealed(keys + 16) * sizes.sealed(size + value_size + 32) // 4,
        scratch=many.scratch_bytes(p.target, size, value_size, len(call.operands)),
        expression=call.expression,
        varies=tuple(_varies(x, group) for x in call.operands),
        known=_known(size, value_size),
    )


def _launch_few(p: Program, call: _Call, when: Dim, height: int, caches: Sequence[Cache]) -> None:
    heads, group, queries, keys, size, value_size = call.extent
    *inputs, y = call.tensors
    matrices, blocks = sizes.sealed(y.shape[0] * heads), sizes.ceil_div(keys, BLOCK)
    rows = sizes.sealed(matrices * group * queries * when)
    records = p.new((rows, blocks, value_size + few.RECORD_HEADER), F32)
    # As many sums as stay in registers, but no wider than a value.
    lanes = p.target.lanes * {1: 8, 2: 4, 3: 4, 4: 2}[height]
    while isinstance(value_size, int) and lanes > p.target.lanes and value_size % lanes:
        lanes //= 2
    p.launch(
        few.attend_few,
        [*map(strided, inputs)],
        [*map(strided, call.operands)],
        call.extent,
        call.limits,
        [(strided(cache.past), cache.is_owed) for cache in caches],
        records,
        tasks=matrices * blocks * when,
        work=matrices * sizes.sealed(keys) * sizes.sealed(size + value_size) * (4 + queries),
        scratch=few.SCRATCH_BYTES,
        expression=call.expression,
        is_fixed=tuple(_varies(x, group) == "never" for x in call.operands),
        height=height,
        lanes=lanes,
        known=_known(size, value_size, *(x.strides[2] for x in inputs[1:])),
    )
    p.launch(
        few.merge_blocks,
        records,
        strided(y),
        call.extent,
        call.sinks,
        call.on_nan,
        tasks=rows,
        work=records.size * F32.itemsize,
        scratch=value_size * F32.itemsize,
    )
