"""FusedMatMul and FusedGemm, which ONNX Runtime's optimizer writes."""

from typing import Any

from ortcore.plugin import Unsupported, fused_matmul_order
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.activations import named_activation
from ortcore_native.operators.arithmetic import multiply
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.operators.matmul import stored_as, unrounded_gemm, unrounded_matmul
from ortcore_native.operators.movement import transposed


def _turned(p: Program, x: Tensor, turns_matrices: int, turns_batch: int) -> Tensor:
    order = fused_matmul_order(x.rank, turns_matrices, turns_batch)
    if order == sorted(order):
        return x
    return (
        transposed(p, x, order) if x.constant is None else Constant.of(x.constant.transpose(order))
    )


@lowers("FusedMatMul", domain=MICROSOFT, types=FLOATS)
def fused_matmul(
    p: Program,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    of_one_type(a, b)
    y = unrounded_matmul(p, _turned(p, a, transA, transBatchA), _turned(p, b, transB, transBatchB))
    return stored_as(p, y if alpha == 1 else p.map(multiply, y, alpha), a.dtype)


@lowers("FusedGemm", domain=MICROSOFT, types=FLOATS)
def fused_gemm(
    p: Program,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **given: Any,
) -> Tensor:
    of_one_type(a, b, *filter(None, [c]))
    numbers = [n for n in (activation_alpha, activation_beta, activation_gamma) if n is not None]
    if activation == "Clip":
        raise Unsupported("its activation is a Clip, which has no bounds here")
    y = unrounded_gemm(p, a, b, c, **given)
    return stored_as(p, named_activation(p, y, activation, numbers), a.dtype)
