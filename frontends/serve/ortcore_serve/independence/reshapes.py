"""Operators whose output's shape is given by an operand, or by regrouping axes."""

from collections.abc import Sequence

import onnx_ir as ir

from ortcore.frontend import attributes
from ortcore_serve.independence.facts import ONE, Fact, NotProven, Size, product

_MIXES = "may put parts of different rows together"


def regrouped(source: Fact, shape: Sequence[Size]) -> Fact:
    """The elements keep their order, so rows stay whole if as much precedes their axis as did."""
    axis = _row_axis(shape)
    if source.axis is None or axis is None:
        raise NotProven(_MIXES)
    if product(shape[:axis]) != product(source.sizes[: source.axis]):
        raise NotProven(_MIXES)
    return Fact(tuple(shape), axis)


def _row_axis(shape: Sequence[Size]) -> int | None:
    if product(shape).degree > 1:
        raise NotProven("has several axes that grow with the number of rows")
    return next((axis for axis, size in enumerate(shape) if size.degree), None)


def flatten(node: ir.Node, source: Fact) -> Fact:
    cut = attributes(node)["axis"]
    return regrouped(source, [product(source.sizes[:cut]), product(source.sizes[cut:])])


def reshape(node: ir.Node, source: Fact, target: Fact) -> Fact:
    if target.entries is None or source.axis is None:
        raise NotProven(_MIXES)
    entries = list(target.entries)
    if not attributes(node).get("allowzero"):
        for axis, size in enumerate(source.sizes[: len(entries)]):
            entries[axis] = size if entries[axis] == Size(0) else entries[axis]
    total = product(source.sizes)
    shape = [entry or Size.symbol() for entry in entries]
    if Size(-1) in shape:
        free = shape.index(Size(-1))
        # A size that is not known to divide one request's elements might divide a batch's.
        shape[free] = total.over(product(shape[:free] + shape[free + 1 :])) or Size.symbol()
    result = regrouped(source, shape)
    # A computed entry may turn out to be 0 or -1, and so take on the number of rows.
    if result.axis != source.axis and source.axis < len(entries):
        entry = entries[source.axis]
        if entry is None or (entry.powers and not total.over(entry)):
            raise NotProven(_MIXES)
    return result


def filled(target: Fact) -> Fact:
    """A tensor of the shape that `target` holds, whose elements are all alike."""
    if target.entries is None:
        raise NotProven("has a shape that cannot be followed")
    shape = tuple(entry or Size.symbol() for entry in target.entries)
    return Fact(shape, _row_axis(shape))


def looked_up(table: Fact, indices: Fact) -> Fact:
    """ArrayFeatureExtractor on a constant, as classifiers find their labels: indices go flat."""
    leading = table.sizes[:-1] or (ONE,)
    flat = regrouped(indices, [product(indices.sizes)])
    return Fact((*leading, *flat.sizes), len(leading))
