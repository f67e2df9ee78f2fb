"""ONNX Runtime's Conv and Gemm with an activation attached."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortcore_openvino.building.tensor import Tensor, op
from ortcore_openvino.lowerings import activations
from ortcore_openvino.lowerings.convolution import CHECK_CONVOLUTION, convolution
from ortcore_openvino.lowerings.matmul import gemm
from ortcore_openvino.table import FLOATS, MICROSOFT, all_of, lowers, only, ranks

_ACTIVATIONS: Mapping[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Relu": activations.relu,
    "Sigmoid": activations.sigmoid,
    "Tanh": lambda x: op("Tanh", x),
    "HardSwish": activations.hard_swish,
    "LeakyRelu": activations.leaky_relu,
    "HardSigmoid": activations.hard_sigmoid,
    "Clip": activations.clip_by_attributes,
}
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}
_KNOWN = only(activation=tuple(_ACTIVATIONS))


@lowers("FusedConv", domain=MICROSOFT, types=FLOATS, check=all_of(CHECK_CONVOLUTION, _KNOWN))
def fused_convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **given: Any,
) -> Tensor:
    result = convolution(x, w, bias, **given)
    parameters = dict(zip(_PARAMETERS.get(activation, ()), activation_params))
    return _ACTIVATIONS[activation](result + addend if addend else result, **parameters)


@lowers("FusedGemm", domain=MICROSOFT, types=FLOATS, check=all_of(ranks(2, 2), _KNOWN))
def fused_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "", **given: Any
) -> Tensor:
    own = {name: given.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    wanted = _PARAMETERS.get(activation, ())
    parameters = {name: own[name] for name in wanted if own.get(name) is not None}
    return _ACTIVATIONS[activation](gemm(a, b, c, **given), **parameters)
