"""Matrix multiplications and Einsum."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.equations import explicit_terms, unused_letters
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor, arange

_GEMM_OF_ANY_RANK_SINCE = 29


def _rows(x: Tensor) -> Tensor:
    return x if x.dims is not None and x.rank == 2 else x.op("Flatten", axis=-1)


def _of_any_ranks(dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """An operand that turns out to be a vector gets a second axis, and so does `dy`."""

    def with_ones(sizes: Tensor, before: Extent, after: Extent) -> Tensor:
        return sizes.op("Pad", [before, after], 1)

    rows, columns = (x.shape().op("Shape").equals(1).cast(ir.DataType.INT64) for x in (a, b))
    left, right = (
        a.reshape(with_ones(a.shape(), rows, 0)),
        b.reshape(with_ones(b.shape(), 0, columns)),
    )
    sizes = with_ones(dy.shape(), 0, columns)
    dy = dy.reshape([with_ones(sizes.slice(0, 0, -1), 0, rows), sizes.slice(0, -1)])
    turned = [x.op("Einsum", equation="...ij->...ji") for x in (left, right)]
    da, db = dy @ turned[1], turned[0] @ dy
    return da.sum_to(left).reshape_like(a), db.sum_to(right).reshape_like(b)


@gradient_rule("MatMul")
def matmul(call: Call, dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    is_row, is_column = (x.dims is not None and x.rank == 1 for x in (a, b))
    right, dy = (b.unsqueeze(1), dy.unsqueeze(-1)) if is_column else (b, dy)
    if right.dims is not None and right.rank == 2:
        # The batch becomes part of one matrix multiplication's sum.
        db = _rows(a).op("Gemm", _rows(dy), transA=1)
        return dy @ right.swap(), db.squeeze(1) if is_column else db
    if a.dims is None or b.dims is None:
        return _of_any_ranks(dy, a, b)
    left, dy = (a.unsqueeze(0), dy.unsqueeze(-2)) if is_row else (a, dy)
    da = (dy @ b.swap()).sum_to(left)
    return da.squeeze(0) if is_row else da, (left.swap() @ dy).sum_to(b)


@gradient_rule("Gemm")
def gemm(
    call: Call, dy: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None, **given: Any
) -> Tensors:
    alpha, is_a_turned, is_b_turned = given["alpha"], given["transA"], given["transB"]
    dc = c and dy.sum_to(c) * given["beta"]
    if (call.node.version or 0) >= _GEMM_OF_ANY_RANK_SINCE and a.rank != 2:
        is_a_turned = is_a_turned and a.rank > 1
        left, right = a.swap() if is_a_turned else a, b.swap() if is_b_turned else b
        da, db = matmul(call, dy * alpha, left, right)
        return da.swap() if is_a_turned else da, db.swap() if is_b_turned else db, dc
    if is_a_turned:
        da = b.op("Gemm", dy, transA=is_b_turned, transB=1, alpha=alpha)
    else:
        da = dy.op("Gemm", b, transB=1 - is_b_turned, alpha=alpha)
    if is_b_turned:
        db = dy.op("Gemm", a, transA=1, transB=is_a_turned, alpha=alpha)
    else:
        db = a.op("Gemm", dy, transA=1 - is_a_turned, alpha=alpha)
    return da, db, dc


@gradient_rule("Einsum")
def einsum(call: Call, dy: Tensor, *operands: Tensor, equation: str) -> Tensors:
    terms, result = explicit_terms(equation, [x.rank for x in operands])
    pairs = list(zip(terms, operands))
    return [
        _einsum_gradient(term, x, [(result, dy), *pairs[:n], *pairs[n + 1 :]])
        if call.needs(x)
        else None
        for n, (term, x) in enumerate(pairs)
    ]


def _einsum_gradient(term: str, x: Tensor, others: Sequence[tuple[str, Tensor]]) -> Tensor:
    terms, operands = [other for other, _ in others], [operand for _, operand in others]
    spare, letters = unused_letters(term + "".join(terms)), list(term)
    for axis, letter in enumerate(term):
        if letter in term[:axis]:  # A diagonal: the gradient is zero off it.
            letters[axis] = next(spare, "")
            if not letters[axis]:
                raise Unsupported("its equation leaves no letter free")
            counting = arange(x.graph, x.size(axis))
            terms.append(letter + letters[axis])
            operands.append(counting.unsqueeze(1).equals(counting).cast_like(x))
    kept = "".join(letter for letter in letters if letter in "".join(terms))
    dx = x.graph.op("Einsum", *operands, equation=f"{','.join(terms)}->{kept}")
    summed = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return dx.unsqueeze(*summed).expand_like(x).sum_to(x)
