"""Matrix multiplications, convolutions and biases that ONNX Runtime fuses with an activation."""

from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Unsupported, fused_matmul_order
from ortcore_training.gradients.table import MICROSOFT, definition
from ortcore_training.gradients.tensor import Tensor

# The standard activations that may be fused, with their attributes in order.
ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def activated(x: Tensor, name: str, **parameters: float | None) -> Tensor:
    if name and name not in ACTIVATIONS:
        raise Unsupported(f"its activation is {name!r}")
    return x.op(name, **{key: parameters.get(key) for key in ACTIVATIONS[name]}) if name else x


@definition("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(x, bias).op("Gelu")


@definition("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(x, bias).op("Gelu", approximate="tanh")


@definition("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).op("Sigmoid")


def _arranged(x: Tensor, is_turned: int, is_batch_turned: int) -> Tensor:
    if not (is_turned or is_batch_turned):  # Then its rank need not be known.
        return x
    return x.transpose(*fused_matmul_order(x.rank, is_turned, is_batch_turned))


@definition("FusedMatMul", domain=MICROSOFT)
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
    return (_arranged(a, transA, transBatchA) @ _arranged(b, transB, transBatchB)) * alpha


@definition("FusedGemm", domain=MICROSOFT)
def fused_gemm(a: Tensor, *others: Tensor, activation: str = "", **given: Any) -> Tensor:
    parameters = {key: given.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma")}
    return activated(a.op("Gemm", *others, **given), activation, **parameters)


@definition("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **given: Any,
) -> Tensor:
    y = with_bias(x.op("Conv", w, b, **given), z)
    if activation == "Clip":
        return y.op("Clip", *activation_params)
    return activated(y, activation, **dict(zip(ACTIVATIONS.get(activation, ()), activation_params)))
