"""What the attention operators share: heads, and attention over them, fused or step by step."""

import math
from typing import Any

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.kit.operator_rules import check_heads
from ortcore.kit.shapes import broadcasts_to
from ortcore.kit.tracing.arguments import Scoring
from ortcore.kit.tracing.expressions import DType, Tensor, wide
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.matmul import matmul
from ortcore.kit.tracing.shape_arithmetic import array_of
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View

# Swaps heads and positions.
BY_TOKEN = 0, 2, 1, 3


def split_heads(trace: Trace, x: Tensor, heads: int) -> View:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise Declined(f"shape {x.shape} does not split into {heads} heads")
    return trace.reshaped(x, *x.shape[:2], heads, x.shape[2] // heads).transpose(BY_TOKEN)


def merge_heads(trace: Trace, x: Tensor) -> View:
    batch, heads, length, size = x.shape
    return trace.reshaped(trace.view(x).transpose(BY_TOKEN), batch, length, heads * size)


def positions(trace: Trace, count: int, first: int = 0) -> View:
    return trace.arange(array_of([first]), np.array(1), count)


def scaled_by(scale: float | None, q: View, **others: Any) -> Scoring:
    """An operator's scoring. A `scale` of None stands for the usual one."""
    return Scoring(1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale, **others)


def attend(
    trace: Trace,
    q: View,
    k: View,
    v: View,
    mask: Tensor | None,
    scoring: Scoring,
    *,
    rounds: bool = False,
) -> Tensor:
    """Attention over [batch, heads, positions, size], fused if a kernel takes the operands.

    If it `rounds`, it is not fused, and each step's result has the operands' type.
    """
    check_same_type(q, k, v)
    check_heads(q, k, v)
    scores = *q.shape[:3], k.shape[2]
    if mask is not None and not broadcasts_to(mask.shape, scores):
        raise Declined("the mask does not broadcast to the scores")
    if q.size and k.size and v.size and not rounds:
        spread = None if mask is None else trace.view(mask).broadcast_to(scores)
        if fused := trace.attend(q, k, v, spread, scoring):
            return fused
    return _step_by_step(trace, q, k, v, mask, scoring, q.dtype if rounds else wide(q.dtype))


def spelled_attention(
    trace: Trace, q: Tensor, k_transposed: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring
) -> View | None:
    """One kernel for MatMul, Softmax and MatMul, or None if there is none for these operands."""
    operands = [q, k_transposed, v]
    if q.ndim not in (3, 4) or any(x.shape[:-2] != q.shape[:-2] or not x.size for x in operands):
        return None
    scores = *q.shape[:-1], v.shape[-2]
    fits_mask = mask is None or broadcasts_to(mask.shape, scores)
    if k_transposed.shape[-2:] != (q.shape[-1], scores[-1]) or not fits_mask:
        return None
    if len({x.dtype for x in (*operands, mask) if x is not None}) > 1:
        return None
    queries, keys, values = (trace.view(x).broadcast_to((1, *x.shape)[-4:]) for x in operands)
    keys = keys.swap_last_axes()
    shared = _unrepeated(trace, keys), _unrepeated(trace, values)
    if shared[0].shape[1] == shared[1].shape[1]:
        keys, values = shared
    spread = None if mask is None else trace.view(mask).broadcast_to((1, *scores)[-4:])
    y = trace.attend(queries, keys, values, spread, scoring)
    return y and y.reshape((*q.shape[:-1], v.shape[-1]))


def _unrepeated(trace: Trace, x: View) -> View:
    """The heads before an exporter's Expand and Reshape repeated them. That copy is then dead."""
    if not x.strides[1]:
        return x[:, :1]
    source = trace.source_of(x.buffer)
    if source is None or source.ndim != 5 or source.strides[2] or not x.is_packed:
        return x
    batch, heads, group, *rest = source.shape
    return source[:, :, :1].squeeze([2]) if x.shape == (batch, heads * group, *rest) else x


def _step_by_step(
    trace: Trace, q: View, k: View, v: View, mask: Tensor | None, scoring: Scoring, work: DType
) -> Tensor:
    """With the scores in the type `work`. Of the scoring's factors, it has the operands' alone."""
    if scoring.sinks is not None:
        raise Declined("no attention kernel takes these heads, so they cannot have sinks")
    (batch, heads, queries, _), (_, own, keys, value_size) = q.shape, v.shape
    values, ends = trace.converted(v, work), None
    if scoring.last_keys is not None:
        last = scoring.last_keys.reshape(batch, 1, 1, 1)
        ends = trace.apply("W({0}) + 1", last, dtype=np.dtype(np.int64))
        rows = positions(trace, keys).reshape(keys, 1)
        values = trace.apply("pick({1} < {2}, {0}, W(0))", values, rows, ends)

    def grouped(x: Tensor) -> View:
        return trace.reshaped(x, batch, own, heads // own * queries, x.shape[3])

    def scaled(x: View, factor: float) -> View:
        y = trace.converted(x, work)
        return trace.view(y if factor == 1 else trace.apply("{0} * {1}", y, np.array(factor, work)))

    left, right = grouped(scaled(q, scoring.q_scale)), scaled(k, scoring.k_scale)
    products = matmul(trace, left, right.swap_last_axes())
    scores: Tensor = trace.reshaped(products, batch, heads, queries, keys)
    if scoring.softcap:
        scores = trace.apply("{1} * tanh({0} / {1})", scores, scoring.softcap)
    if mask is not None:
        scores = trace.apply("{0} + {1}", scores, mask)
    scores = trace.view(_in_sight(trace, scores, ends, scoring))
    weights: Tensor = trace.softmax(scores, 3, 3)
    if scoring.zero_blind:
        best = trace.reduce(scores, (3,), "Max")
        weights = trace.apply("pick({1} == -infinity(), W(0), {0})", weights, best)
    y = matmul(trace, grouped(weights), values)
    return trace.converted(trace.reshaped(y, batch, heads, queries, value_size), q.dtype)


def _in_sight(trace: Trace, scores: Tensor, ends: Tensor | None, scoring: Scoring) -> Tensor:
    """The scores, with minus infinity for the keys that a query's position hides."""
    queries, keys = scores.shape[2:]
    columns, first = positions(trace, keys), scoring.first_position
    rows: Tensor = positions(trace, queries, -queries if first is None else first).reshape(
        queries, 1
    )
    if first is None:
        rows = trace.apply("{0} + {1}", rows, array_of([keys]) if ends is None else ends)
    if ends is not None:
        rows = trace.apply("pick({0} < {1}, {0}, {1} - 1)", rows, ends)
        scores = trace.apply("pick({1} < {2}, {0}, -infinity())", scores, columns, ends)
    for bound, later, earlier in ((scoring.left, rows, columns), (scoring.right, columns, rows)):
        if bound >= 0:
            formula = "pick({1} - {2} <= {3}, {0}, -infinity())"
            scores = trace.apply(formula, scores, later, earlier, np.array(bound))
    return scores
