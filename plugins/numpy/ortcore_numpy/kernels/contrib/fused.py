"""Matrix multiplications, convolutions and biases fused with an activation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Array, check_shape, fused_matmul_order
from ortcore_numpy.arrays import namespace, real_valued, widened
from ortcore_numpy.kernels import activations
from ortcore_numpy.kernels.contrib.legacy import parametric_softplus, scaled_tanh
from ortcore_numpy.kernels.convolution import conv
from ortcore_numpy.kernels.matmul import gemm, matmul
from ortcore_numpy.sliding import Ints
from ortcore_numpy.table import MICROSOFT, register
from ortcore_numpy.weights import register_with_weights

# Each function, and its parameters in order with their defaults.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Array], Mapping[str, float]]] = {
    "": (lambda x: x, {}),
    "Celu": (activations.celu, {"alpha": 1.0}),
    "Clip": (activations.clip_6, {"min": -float("inf"), "max": float("inf")}),
    "Elu": (activations.elu, {"alpha": 1.0}),
    "HardSigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (activations.hard_swish, {}),
    "LeakyRelu": (activations.leaky_relu, {"alpha": 0.01}),
    "ParametricSoftplus": (parametric_softplus, {"alpha": 1.0, "beta": 1.0}),
    "Relu": (activations.relu, {}),
    "ScaledTanh": (scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "Selu": (activations.selu, {"alpha": 1.6732632, "gamma": 1.050701}),
    "Sigmoid": (activations.sigmoid, {}),
    "Softplus": (activations.softplus, {}),
    "Softsign": (activations.softsign, {}),
    "Tanh": (lambda x: namespace(x).tanh(x), {}),
    "ThresholdedRelu": (activations.thresholded_relu, {"alpha": 1.0}),
}


def _unknown_activation(node: ir.Node) -> str | None:
    name = node.attributes.get_string("activation", "")
    return None if name in _ACTIVATIONS else f"the fused activation {name!r} is not supported"


def with_bias(x: Array, bias: Array | None) -> Array:
    """`x`, which is float32 or wider, plus a bias along its last axis."""
    if bias is None:
        return x
    check_shape("bias", bias, *x.shape[-1:])
    return x + widened(bias)


@register("Gelu", "BiasGelu", domain=MICROSOFT)
@real_valued
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(with_bias(x, bias))


@register("FastGelu", domain=MICROSOFT)
@real_valued
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(with_bias(x, bias), approximate="tanh")


@register("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return activations.swish(x, alpha=alpha)


@register_with_weights("FusedMatMul", domain=MICROSOFT)
@real_valued
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    left = a.transpose(fused_matmul_order(a.ndim, transA, transBatchA))
    y = matmul(left, b.transpose(fused_matmul_order(b.ndim, transB, transBatchB)))
    return y if alpha == 1 else alpha * y


@register_with_weights("FusedGemm", domain=MICROSOFT, check=_unknown_activation)
@real_valued
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    activate, defaults = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activate(y, **{k: v if given.get(k) is None else given[k] for k, v in defaults.items()})


@register_with_weights("FusedConv", domain=MICROSOFT, check=_unknown_activation)
@real_valued
def fused_conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    y = conv(x, w, b, auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, **window)
    if z is not None:
        check_shape("Z", z, *y.shape)
        y += widened(z)
    activate, defaults = _ACTIVATIONS[activation]
    return activate(y, **{**defaults, **dict(zip(defaults, activation_params))})
