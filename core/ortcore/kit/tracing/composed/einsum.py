"""Einsum, as diagonals, sums and matrix multiplications, from left to right."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ortcore.contract.errors import Declined
from ortcore.kit.shapes import broadcast_shape
from ortcore.kit.tracing.composed.table import register
from ortcore.kit.tracing.expressions import Tensor, wide
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.matmul import matmul
from ortcore.kit.tracing.operators.table import FLOATS, WIDE_INTEGERS
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Labelled(NamedTuple):
    """An axis of the ellipsis is labelled by its distance from that one's end, as text."""

    view: View
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> View:
        return self.view.transpose([self.labels.index(label) for label in labels])


def _labels(term: str, rank: int | None, hidden: int = 0) -> list[str]:
    """`hidden` is the length of the ellipsis, unless the `rank` says."""
    if not (match := _TERM.fullmatch(term)):
        raise Declined(f"{term!r} is not a term of an equation")
    first, ellipsis, last = match.groups()
    hidden = hidden if rank is None else rank - len(first + last)
    if hidden < 0 or (hidden and not ellipsis):
        raise Declined(f"the term {term!r} does not fit its tensor's rank")
    return [*first, *map(str, range(hidden, 0, -1)), *last]


def _diagonal(view: View, labels: Sequence[str]) -> _Labelled:
    """With one axis for each label."""
    sizes, strides = dict(zip(labels, view.shape)), dict.fromkeys(labels, 0)
    for label, size, stride in zip(labels, view.shape, view.strides):
        if size != sizes[label]:
            raise Declined(f"the axes labelled {label} differ in size")
        strides[label] += stride
    return _Labelled(
        replace(view, shape=(*sizes.values(),), strides=(*strides.values(),)), [*sizes]
    )


def _summed(trace: Trace, x: _Labelled, needed: Collection[str]) -> _Labelled:
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in needed)
    view = trace.reduce(x.view, axes, "Sum").squeeze(axes) if axes else x.view
    return _Labelled(view, [label for label in x.labels if label in needed])


def _contracted(trace: Trace, x: _Labelled, y: _Labelled, needed: Collection[str]) -> _Labelled:
    x, y = _summed(trace, x, {*needed, *y.labels}), _summed(trace, y, {*needed, *x.labels})
    shared = [label for label in x.labels if label in y.labels]
    batch, inner = [s for s in shared if s in needed], [s for s in shared if s not in needed]
    rows, columns = ([label for label in z.labels if label not in shared] for z in (x, y))
    sizes = dict(zip(x.labels + y.labels, x.view.shape + y.view.shape))

    def matrices(z: _Labelled, *groups: list[str]) -> View:
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return trace.reshaped(z.arranged([label for group in groups for label in group]), *shape)

    product = matmul(trace, matrices(x, batch, rows, inner), matrices(y, batch, inner, columns))
    labels = batch + rows + columns
    return _Labelled(trace.reshaped(product, *(sizes[label] for label in labels)), labels)


@register("Einsum", since=12, types=(*FLOATS, *WIDE_INTEGERS))
def einsum(trace: Trace, *operands: Tensor, equation: str) -> Tensor:
    check_same_type(*operands)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise Declined(f"the equation has {len(terms)} terms for {len(operands)} inputs")
    given = [_labels(term, x.ndim) for term, x in zip(terms, operands)]
    counts = Counter(label for labels in given for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(s for s, n in counts.items() if n == 1 and s.isalpha()))
    result = _labels(output, None, sum(map(str.isdigit, counts)))
    if len(set(result) & counts.keys()) < len(result):
        raise Declined("the output has a label twice, or one that no input has")

    views = [trace.view(trace.converted(x, wide(x.dtype))) for x in operands]
    tensors = [*map(_diagonal, views, given)]
    sizes = dict.fromkeys(counts, 1)
    for view, labels in tensors:
        sizes.update(zip(labels, broadcast_shape(view.shape, [sizes[label] for label in labels])))
    total, *rest = (
        _Labelled(view.broadcast_to(tuple(sizes[label] for label in labels)), labels)
        for view, labels in tensors
    )
    while rest:
        needed = {*result, *(label for later in rest[1:] for label in later.labels)}
        total = _contracted(trace, total, rest.pop(0), needed)
    return trace.converted(_summed(trace, total, result).arranged(result), operands[0].dtype)
