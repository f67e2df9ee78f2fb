"""Matrix multiplications."""

import re

import onnx_ir as ir

from ortcore_openvino.building import shapes
from ortcore_openvino.building.tensor import Tensor, fusible, op
from ortcore_openvino.table import FLOATS, MICROSOFT, all_of, lowers, only, ranks


@lowers("MatMul", types=FLOATS, check=all_of(ranks(1), ranks(1, position=1)))
def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    result = op("MatMul", a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    if b.is_constant and b.rank == 2 and a.rank > 1:
        result.bias_axis = result.rank - 1
    return result


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """The sum, within the kernel that computes `x` if the bias has one number for each channel."""
    if bias is None:
        return x
    if x.bias_axis is not None and bias.rank <= x.rank:
        wanted = [size if axis == x.bias_axis else 1 for axis, size in enumerate(x.dims)]
        if [*[1] * (x.rank - bias.rank), *bias.dims] == wanted:
            return x + fusible(bias)
    return x + bias


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@lowers("Gemm", since=7, types=FLOATS, check=all_of(ranks(2, 2), ranks(2, 2, position=1)))
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = scaled(matmul(a, b, bool(transA), bool(transB)), alpha)
    if c is None or beta == 0:
        return result
    total = add_bias(result, scaled(c, beta))
    if c.rank <= 2 and shapes.broadcasts_to(c, result.dims):
        return total
    # C broadcasts one way only, so this fails if it has made the result grow.
    return shapes.reshape(total, shapes.shape_of(result))


@lowers(
    "FusedMatMul",
    domain=MICROSOFT,
    types=FLOATS,
    check=all_of(ranks(2), ranks(2, position=1), only(transBatchA=(0, 1), transBatchB=(0, 1))),
)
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
    a = shapes.move_axis(a, 0, -2) if transBatchA else a
    b = shapes.move_axis(b, 0, -2) if transBatchB else b
    return scaled(matmul(a, b, bool(transA), bool(transB)), alpha)


def _check_equation(node: ir.Node) -> str | None:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    if not re.fullmatch(r"[a-zA-Z.]+(,[a-zA-Z.]+)*(->[a-zA-Z.]*)?", equation):
        return f"OpenVINO is not used for the equation {equation!r}"
    terms = [term.replace(".", "") for term in equation.partition("->")[0].split(",")]
    if any(len(set(term)) != len(term) for term in terms):
        return "OpenVINO is not used for diagonals"
    return None


@lowers("Einsum", types=FLOATS, check=_check_equation)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return op("Einsum", *operands, equation=equation.replace(" ", ""))
