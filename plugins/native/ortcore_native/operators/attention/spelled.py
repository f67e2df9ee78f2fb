"""The nodes that `rewrites/attention.py` makes of attention as exporters spell it.

The nodes between them are lowered as ever, into a lazy formula. If that does not fit attention's
kernels after all, the scores are computed whole.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from ortcore_native.kernels.attention.definition import KEEP_NAN, ZERO_FOR_NAN
from ortcore_native.language import F32, Value, computed_in, where
from ortcore_native.lowering.formulas import Formula, regrouped_matrices
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import FUSED, lowers
from ortcore_native.lowering.tensors import Shape, Tensor, View
from ortcore_native.operators.arithmetic import multiply
from ortcore_native.operators.attention.launch import grouped, launch
from ortcore_native.operators.attention.scores import Scoring, products, scoring_of
from ortcore_native.operators.matmul import lower_matmul, stored_as
from ortcore_native.operators.movement import reshape, resolved_shape, transposed
from ortcore_native.operators.softmax import softmax


@lowers("AttentionProducts", domain=FUSED)
def attention_products(p: Program, queries: Tensor, columns: Tensor, *, scale: float) -> Tensor:
    if min(queries.rank, columns.rank) < 2:
        result = lower_matmul(p, queries, columns)
    else:
        result = products(p, queries, columns)
    return stored_as(p, result if scale == 1 else p.map(multiply, result, scale), queries.dtype)


@lowers("RegroupedScores", domain=FUSED)
def regrouped_scores(p: Program, scores: Tensor, wanted: Tensor, *, allowzero: int = 0) -> Tensor:
    """A Reshape of the leading axes, which leaves the scores a formula of their products."""
    scoring = scoring_of(scores)
    if scoring is None or not _may_be_equal(scoring.products.shape, scores.shape):
        return reshape(p, scores, wanted, allowzero=allowzero)
    root = scoring.products
    for own, size in zip(root.shape, scores.shape):
        p.same(own, size, "a bias enlarges the scores before their heads are regrouped")
    shape = tuple(resolved_shape(p, root, wanted, allowzero))
    if shape[-2:] != root.shape[-2:]:
        return p.reshape(scores, shape)
    p.same(root.size, math.prod(shape), "the shapes' counts of elements differ")

    @functools.cache
    def rebuilt(x: Tensor) -> Tensor:
        if x is root:
            return replace(root, shape=shape)
        if isinstance(x, Formula) and x not in scoring.operands:
            return replace(x, shape=shape, operands=[*map(rebuilt, x.operands)])
        return x if not x.rank else p.reshape(p.view(x).broadcast_to(root.shape), shape)

    return rebuilt(scores)


def _may_be_equal(a: Shape, b: Shape) -> bool:
    """Where they do not broadcast anything that is known to be 1."""
    return len(a) == len(b) and all(m == n or 1 not in (m, n) for m, n in zip(a, b))


def _zero_for_nan(x: Value) -> Value:
    return where(x != x, 0, x)


@lowers("AttentionResult", domain=FUSED)
def attention_result(
    p: Program,
    scores: Tensor,
    values: Tensor,
    *reshapes: Tensor,
    allowzero: Sequence[int] = (),
    reshapes_before: int,
    is_guarded: int,
) -> Tensor:
    """softmax(scores) @ values. The first of the reshapes come before the softmax."""
    shapes = [scores.shape]
    for wanted, allows in zip(reshapes, allowzero):
        before = Tensor(scores.dtype, shapes[-1])
        shapes.append(tuple(resolved_shape(p, before, wanted, allows)))
        p.same(before.size, math.prod(shapes[-1]), "the shapes' counts of elements differ")
    scoring = scoring_of(scores)
    if scoring is not None and _fits(scoring, scores, values, shapes):
        p.fused["attentions that never form their scores whole"] += 1
        return _attended(p, scoring, scores, values, shapes[-1], is_guarded)
    rows = p.reshape(scores, shapes[reshapes_before])
    weights = softmax(p, rows)
    if is_guarded:
        weights = p.map(_zero_for_nan, weights)
    return lower_matmul(p, p.reshape(stored_as(p, weights, values.dtype), shapes[-1]), values)


def _fits(scoring: Scoring, scores: Tensor, values: Tensor, shapes: Sequence[Shape]) -> bool:
    root = scoring.products
    matrix = root.queries.shape[-2], root.columns.shape[-1]
    return (
        all(computed_in(x.dtype) == F32 for x in (root, scores, values))
        and values.rank >= 2
        and root.shape[-2:] == matrix
        and all(shape[-2:] == scores.shape[-2:] for shape in shapes)
    )


def _matrices(p: Program, x: Tensor, batch: Shape) -> Tensor:
    """`x` with its leading axes broadcast to `batch`."""
    if (1,) * (len(batch) + 2 - x.rank) + x.shape[:-2] == batch:
        return _regrouped(p, x, batch)
    return p.view(x).broadcast_to((*batch, *x.shape[-2:]))


def _regrouped(p: Program, x: Tensor, batch: Shape) -> Tensor:
    return p.reshape(x, (*batch, *x.shape[-2:]))


def _shared_heads(k: Tensor, v: Tensor, heads: Dim) -> list[View] | None:
    """The keys and values without their repeats, if both repeat each head equally often."""
    a, b = regrouped_matrices(k), regrouped_matrices(v)
    if a is None or b is None or (a.rank, b.rank) != (5, 5) or a.shape[1:3] != b.shape[1:3]:
        return None
    if (a.strides[2], b.strides[2]) != (0, 0) or a.shape[1] * a.shape[2] != heads:
        return None
    if (k.shape[:-2], v.shape[:-2]) != ((a.shape[0], heads), (b.shape[0], heads)):
        return None
    return [x.transposed((0, 1, 3, 4)) for x in (a, b)]


def _attended(
    p: Program, scoring: Scoring, scores: Tensor, values: Tensor, weights: Shape, is_guarded: int
) -> Tensor:
    root, (rows, count) = scoring.products, scores.shape[-2:]
    queries, columns = root.queries, root.columns
    keys = transposed(p, columns, (*range(columns.rank - 2), columns.rank - 1, columns.rank - 2))
    p.same(values.shape[-2], count, "its operands' inner sizes differ")
    multiplied = p.broadcast(queries.shape[:-2], columns.shape[:-2])
    batch = p.broadcast(weights[:-2], values.shape[:-2])
    # The kernels have two leading axes. Those of the heads before they were merged cost no copy.
    natural = [
        x.shape[:-2]
        for x in (scores, regrouped_matrices(queries), regrouped_matrices(values))
        if x is not None
    ]
    fitting = [s for s in (batch, *natural) if len(s) == 2 and math.prod(s) == math.prod(batch)]
    pair = fitting[0] if fitting else (math.prod(batch[:-1]), math.prod(batch[-1:]))

    def from_scores(x: Tensor) -> View:
        x = _regrouped(p, _matrices(p, x, scores.shape[:-2]), weights[:-2])
        return p.view(_regrouped(p, _matrices(p, x, batch), pair))

    def from_products(x: Tensor) -> View:
        return from_scores(_regrouped(p, _matrices(p, x, multiplied), root.shape[:-2]))

    q = from_products(queries)
    is_plain = root.shape[:-2] == multiplied and weights == scores.shape and len(batch) == 2
    if is_plain and (shared := _shared_heads(keys, values, pair[1])):
        k, v = (x.broadcast_to((pair[0], *x.shape[1:])) for x in shared)
    else:
        k, v = from_products(keys), p.view(_regrouped(p, _matrices(p, values, batch), pair))
    if (k.strides[1], v.strides[1]) == (0, 0) and isinstance(pair[1], int) and pair[1]:
        k, v = (x.sliced(1, 0, 1) for x in (k, v))
    # A mask may broadcast the scores of one query or of one key.
    q = q.broadcast_to((*q.shape[:2], rows, q.shape[3]))
    if k.shape[2] == 1:
        k = k.broadcast_to((*k.shape[:2], count, k.shape[3]))
    operands = [from_scores(p.view(x).broadcast_to(scores.shape)) for x in scoring.operands]
    on_nan = ZERO_FOR_NAN if is_guarded else KEEP_NAN
    q, k, v = grouped(p, q, k, v)
    y = launch(p, q, k, v, scoring.expression, operands, on_nan=on_nan)
    return _regrouped(p, y, batch)
