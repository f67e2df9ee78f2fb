"""Kernels that take a matrix a row at a time: few dot products, norms, and the best score."""

from collections.abc import Iterator

import numpy as np

from ortcore_native.kernels.folds import greatest
from ortcore_native.kernels.ml.lookup import items
from ortcore_native.language import F32, Builder, Pointer, Value, fma, sqrt, where

SUM_LANES = 16


def _rows(k: Builder, x: Pointer, shape: list[Value]) -> Iterator[tuple[Value, Pointer]]:
    """`shape` is the rows, those of a task, their stride, and the columns."""
    rows, per_task, stride, _ = shape
    for row in items(k, rows, per_task):
        yield row, x + row * stride


def affine(
    k: Builder, x: Pointer, shape: list[Value], weights: Pointer, y: Pointer, *, targets: int
) -> None:
    """`weights` has a row for each target, and then the intercepts."""
    width, real = shape[-1], weights.dtype
    for row, values in _rows(k, x, shape):
        totals = [k.variable(k.constant(0, real, SUM_LANES)) for _ in range(targets)]
        for span in k.spans(width, SUM_LANES):
            value = values[span].to(real)
            for n, total in enumerate(totals):
                total.value = fma(value, (weights + n * width)[span], total.value)
        for n, total in enumerate(totals):
            y[row * targets + n] = (total.value.sum() + weights[targets * width + n]).to(F32)


def norm_step(total: Value, value: Value, norm: str) -> Value:
    if norm == "MAX":
        return greatest(total, value)
    return total + abs(value) if norm == "L1" else fma(value, value, total)


def divisor_of(total: Value, norm: str) -> Value:
    """A row whose norm is zero is left as it is."""
    return where(total == 0, 1, sqrt(total) if norm == "L2" else total)


def normalize(k: Builder, x: Pointer, shape: list[Value], y: Pointer, *, norm: str) -> None:
    width, neutral = shape[-1], -np.inf if norm == "MAX" else 0
    for row, values in _rows(k, x, shape):
        total = k.variable(k.constant(neutral, x.dtype, SUM_LANES))
        for span in k.spans(width, SUM_LANES):
            total.value = norm_step(total.value, span.masked(values[span], neutral), norm)
        whole = total.value.reduce(greatest) if norm == "MAX" else total.value.sum()
        divisor = divisor_of(whole, norm)
        for span in k.spans(width, SUM_LANES):
            (y + row * width)[span] = (values[span] / divisor).to(F32)


def best_label(k: Builder, x: Pointer, shape: list[Value], labels: Pointer, y: Pointer) -> None:
    """That of the first of the highest scores, or of the first NaN."""
    for row, scores in _rows(k, x, shape):
        best, highest = k.variable(0), k.variable(scores[0])
        for n in k.range(1, shape[-1]):
            is_better = ~(scores[n] <= highest.value) & (highest.value == highest.value)
            best.value = where(is_better, n, best.value)
            highest.value = where(is_better, scores[n], highest.value)
        y[row] = labels[best.value]
