"""Matrix multiplications."""

import numpy as np

from ortcore_coreml.builders.table import FLOATS, MICROSOFT, builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import Tensor, op

_MAX_LINEAR_RANK = 3


def _matmul(
    a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False, bias: Tensor | None = None
) -> Tensor:
    if b.data is None or b.rank != 2 or a.rank > _MAX_LINEAR_RANK or flip_a:
        return _plus(op("matmul", x=a, y=b, transpose_x=flip_a, transpose_y=flip_b), bias)
    weight = b if flip_b else shapes.transpose(b, [1, 0])
    if bias and bias.data is not None and bias.shape == weight.shape[:1]:
        return op("linear", x=a, weight=weight, bias=bias)
    return _plus(op("linear", x=a, weight=weight, bias=a.like(np.zeros(weight.fixed(0)))), bias)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    shapes.check_fits(x, bias)
    return x + bias if bias else x


@builder("MatMul", types=FLOATS)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """coremltools cannot type a `matmul` with a vector on the right."""
    refuse_if(not a.rank or not b.rank, "one of its operands is a scalar")
    result = _matmul(shapes.with_rank(a, 2), shapes.unsqueeze(b, [1] if b.rank == 1 else []))
    added = [result.rank + axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    return shapes.squeeze(result, added)


@builder("Gemm", since=7, types=FLOATS)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    refuse_if((a.rank, b.rank) != (2, 2), "its operands are not matrices")
    bias = None if c is None or beta == 0 else c if beta == 1 else c * beta
    if alpha == 1:
        return _matmul(a, b, bool(transA), bool(transB), bias)
    return _plus(_matmul(a, b, bool(transA), bool(transB)) * alpha, bias)


@builder("FusedMatMul", domain=MICROSOFT, types=FLOATS)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    refuse_if(transBatchA or transBatchB, "Core ML is not used for transposed batches")
    refuse_if(min(a.rank, b.rank) < 2, "one of its operands is not a matrix")
    result = _matmul(a, b, bool(transA), bool(transB))
    return result if alpha == 1 else result * alpha
