"""Einsum, as views, sums and batched matrix multiplications, from left to right."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.casts import cast
from ortcore_native.operators.matmul import batched
from ortcore_native.operators.reductions import reduced

_T = ir.DataType
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    # One for each axis. Those of an ellipsis are "0", "1" and so on, counted from its end.
    labels: list[str]

    def size(self, label: str) -> Dim:
        return self.tensor.shape[self.labels.index(label)]


def _labels(term: str, rank: int) -> list[str]:
    found = _TERM.fullmatch(term)
    if found is None:
        raise ValueError(f"{term!r} is not a term of an equation")
    before, ellipsis, after = found.groups()
    hidden = rank - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ValueError(f"the term {term!r} does not fit rank {rank}")
    return [*before, *map(str, reversed(range(hidden))), *after]


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    seen = [label for term in terms for label in term]
    if not arrow:
        right = "..." + "".join(sorted(c for c in seen if c.isalpha() and seen.count(c) == 1))
    hidden = len({label for label in seen if label.isdigit()})
    result = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(result)) < len(result) or not set(result) <= set(seen):
        raise ValueError("a label of the result repeats, or is in no operand")
    return terms, result


def _diagonal(p: Program, x: Tensor, labels: Sequence[str]) -> _Operand:
    """An operand in which no label repeats."""
    view = p.view(x)
    shape: dict[str, Dim] = {}
    strides: dict[str, Dim] = {}
    for label, size, stride in zip(labels, view.shape, view.strides):
        shape[label] = p.same(shape.get(label, size), size, "a diagonal's axes differ in size")
        strides[label] = strides.get(label, 0) + stride
    return _Operand(view.restrided([*shape.values()], [*strides.values()]), list(shape))


def _summed(p: Program, x: _Operand, kept: Collection[str]) -> _Operand:
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    if not axes:
        return x
    labels = [label for label in x.labels if label in kept]
    return _Operand(p.reshape(reduced(p, x.tensor, axes), [*map(x.size, labels)]), labels)


def _ordered(p: Program, x: _Operand, labels: Sequence[str]) -> Tensor:
    order = [x.labels.index(label) for label in labels]
    return x.tensor if order == sorted(order) else p.view(x.tensor).transposed(order)


def _contracted(p: Program, a: _Operand, b: _Operand, kept: Collection[str]) -> _Operand:
    a, b = _summed(p, a, {*kept, *b.labels}), _summed(p, b, {*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    batch, inner = [c for c in shared if c in kept], [c for c in shared if c not in kept]
    common = {label: p.broadcast((a.size(label),), (b.size(label),))[0] for label in shared}

    def matrices(x: _Operand, first: list[str], second: list[str]) -> Tensor:
        labels = batch + first + second
        shape = {label: common.get(label, x.size(label)) for label in labels}
        view = p.view(_ordered(p, x, labels)).broadcast_to(tuple(shape.values()))
        merged = [math.prod(shape[label] for label in run) for run in (first, second)]
        return p.reshape(view, [*view.shape[: len(batch)], *merged])

    product = batched(p, matrices(a, rows, inner), matrices(b, inner, columns))
    shape = [*product.shape[:-2], *map(a.size, rows), *map(b.size, columns)]
    return _Operand(p.reshape(product, shape), batch + rows + columns)


@lowers("Einsum", since=12, types=FLOATS | {_T.INT32, _T.INT64, _T.UINT32, _T.UINT64})
def einsum(p: Program, *inputs: Tensor, equation: str) -> Tensor:
    terms, wanted = _parsed(equation, [x.rank for x in inputs])
    result, *rest = (_diagonal(p, x, labels) for x, labels in zip(inputs, terms))
    for position, operand in enumerate(rest, 1):
        kept = {*wanted, *(label for later in rest[position:] for label in later.labels)}
        result = _contracted(p, result, operand, kept)
    return cast(p, _ordered(p, _summed(p, result, wanted), wanted), inputs[0].dtype)
