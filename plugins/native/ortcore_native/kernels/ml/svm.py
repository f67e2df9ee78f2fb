"""Support vector machines, in the layout that LIBSVM gives them."""

import functools
from collections.abc import Iterator

from ortcore_native import functions
from ortcore_native.kernels.ml.lookup import items
from ortcore_native.kernels.ml.vectors import TILE_ROWS, Term, compare
from ortcore_native.language import (
    F32,
    F64,
    I64,
    Builder,
    Pointer,
    Value,
    fma,
    maximum,
    minimum,
    where,
)

TASK_ROWS = 64
_SUM_LANES = 8
# LIBSVM's constants. Probabilities agree with the trained model's only if they are kept.
_LEAST_PROBABILITY, _TOLERANCE, _SWEEPS = 1e-7, 0.005, 100


def _power(base: Value, degree: int) -> Value:
    if degree <= 1:
        return base if degree else base.like(1)
    half = _power(base, degree // 2)
    return half * half * base if degree % 2 else half * half


def _similarity(total: Value, gamma: Value, coef0: Value, kind: str, degree: int) -> Value:
    """From a squared distance, or a dot product."""
    if kind == "RBF":
        return functions.exp(-gamma * total)
    if kind == "POLY":
        return _power(gamma * total + coef0, degree)
    if kind == "SIGMOID":
        return functions.tanh(gamma * total + coef0)
    return total


def decide(
    k: Builder,
    x: Pointer,
    shape: list[Value],
    panels: Pointer,
    parameters: list[Value],
    sums: tuple[Pointer, Pointer, Pointer, Value],
    y: Pointer,
    *,
    kind: str,
    degree: int,
) -> None:
    """Weighted sums of the kernel function of each row and each support vector.

    Each sum has two runs of vectors: their first, their number, and where their weights start.
    """
    values, count = k.scratch(panels.dtype), shape[-1]
    gamma, coef0 = (parameter.to(panels.dtype) for parameter in parameters)
    finish = functools.partial(_similarity, gamma=gamma, coef0=coef0, kind=kind, degree=degree)
    term: Term = "square" if kind == "RBF" else "product"
    for task in k.tasks():
        first = task * TILE_ROWS
        for n in k.range(compare(k, x, shape, panels, first, values, term, finish)):
            _weigh(k, values + n * count, *sums, y + (first + n) * sums[-1])


def _weigh(
    k: Builder,
    values: Pointer,
    runs: Pointer,
    weights: Pointer,
    offsets: Pointer,
    count: Value,
    y: Pointer,
) -> None:
    for number in k.range(count):
        total = k.variable(k.constant(0, F64, _SUM_LANES))
        for run in k.range(2 * number, 2 * number + 2):
            first, length, first_weight = (runs[3 * run + n] for n in range(3))
            for span in k.spans(length, _SUM_LANES):
                value = (values + first)[span].to(F64)
                total.value = fma(value, (weights + first_weight)[span].to(F64), total.value)
        y[number] = (total.value.sum() + offsets[number].to(F64)).to(F32)


def _pairs(k: Builder, classes: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Each pair of classes, and its number."""
    number = k.variable(0)
    for first in k.range(classes):
        for second in k.range(first + 1, classes):
            yield first, second, number.value
            number.value += 1


def vote(
    k: Builder, margins: Pointer, shape: list[Value], labels: Pointer, winners: Pointer
) -> None:
    """The first of the classes that win the most pairs."""
    rows, pairs, classes = shape
    wins = k.scratch(I64)
    for row in items(k, rows, TASK_ROWS):
        for label in k.range(classes):
            wins[label] = 0
        for first, second, pair in _pairs(k, classes):
            winner = where(margins[row * pairs + pair] > 0, first, second)
            wins[winner] += 1
        best = k.variable(0)
        for label in k.range(classes):
            best.value = where(wins[label] > wins[best.value], label, best.value)
        winners[row] = labels[best.value]


def couple(
    k: Builder, margins: Pointer, shape: list[Value], slopes: Pointer, offsets: Pointer, y: Pointer
) -> None:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng.

    It minimises p'Qp over the p that sum to one, a coordinate at a time.
    """
    rows, pairs, classes = shape
    p, gradient = k.scratch(F64), k.scratch(F64) + classes
    q = gradient + classes

    def dot(a: Pointer, b: Pointer) -> Value:
        total = k.variable(k.constant(0, F64))
        for n in k.range(classes):
            total.value += a[n] * b[n]
        return total.value

    for row in items(k, rows, TASK_ROWS):
        for i in k.range(classes):
            p[i], q[i * classes + i] = 1 / classes.to(F64), 0
        for i, j, pair in _pairs(k, classes):
            logit = margins[row * pairs + pair].to(F64) * slopes[pair].to(F64)
            chance = 1 / (1 + functions.exp(logit + offsets[pair].to(F64)))
            chance = minimum(1 - _LEAST_PROBABILITY, maximum(_LEAST_PROBABILITY, chance))
            q[i * classes + j] = q[j * classes + i] = -chance * (1 - chance)
            q[i * classes + i] += (1 - chance) * (1 - chance)
            q[j * classes + j] += chance * chance
        sweeps = k.variable(0)
        with k.loop() as loop:
            for i in k.range(classes):
                gradient[i] = dot(q + i * classes, p)
            objective, is_settled = dot(p, gradient), k.variable(sweeps.value >= 0)
            for i in k.range(classes):
                is_settled.value &= ~(abs(gradient[i] - objective) >= _TOLERANCE / classes.to(F64))
            loop.end_if(is_settled.value | (sweeps.value == _SWEEPS))
            sweeps.value += 1
            for i in k.range(classes):
                step = (dot(p, gradient) - gradient[i]) / q[i * classes + i]
                p[i] += step
                shrink = 1 / (1 + step)
                for j in k.range(classes):
                    gradient[j] = (gradient[j] + step * q[i * classes + j]) * shrink
                    p[j] *= shrink
        for i in k.range(classes):
            y[row * classes + i] = p[i].to(F32)
