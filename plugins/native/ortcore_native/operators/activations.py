"""Activation functions. Their attributes are constants of the kernel."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_native import functions
from ortcore_native.kernels.folds import greatest, least
from ortcore_native.language import F64, Value, computed_in, fma, maximum, minimum, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, MICROSOFT, NUMBERS, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.operators.casts import converted
from ortcore_native.operators.elementwise import (
    check_choice,
    lower_as_maps,
    lowers_elementwise,
    of_one_type,
)


def relu(x: Value) -> Value:
    return maximum(0, x)


def leaky_relu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, alpha * x, x)


def _prelu(x: Value, slope: Value) -> Value:
    return where(x < 0, slope * x, x)


def _thresholded_relu(x: Value, *, alpha: float) -> Value:
    return where(x > alpha, x, 0)


def elu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, alpha * functions.expm1(x), x)


def _selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return gamma * elu(x, alpha=alpha)


def _celu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, alpha * functions.expm1(x / alpha), x)


def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return minimum(1, maximum(0, alpha * x + beta))


def _hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * functions.sigmoid(x if alpha == 1 else alpha * x)


def softplus(x: Value) -> Value:
    return relu(x) + functions.log1p(functions.exp_of_nonpositive(-abs(x)))


def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


def _mish(x: Value) -> Value:
    # With e = exp(x), tanh(log(1 + e)) is e (e + 2) / (e (e + 2) + 2), which is one from 20 on.
    grown = functions.exp(minimum(20.0, x))
    top = grown * (grown + 2)
    return x * (top / (top + 2))


def gelu(x: Value) -> Value:
    return x * fma(functions.erf(x * math.sqrt(0.5)), 0.5, 0.5)


def tanh_gelu(x: Value) -> Value:
    scale = math.sqrt(2 / math.pi)
    return x * fma(functions.tanh(x * fma(x * x, 0.044715 * scale, scale)), 0.5, 0.5)


def _shrink(x: Value, *, bias: float, lambd: float) -> Value:
    real = x if x.dtype.kind == "f" else x.to(F64)
    if x.dtype.kind != "f" and bias % 1 == 0:
        # A float would round large integers.
        offset = int(bias) % 2 ** (8 * x.dtype.itemsize)
        return where(real < -lambd, x + offset, where(real > lambd, x - offset, 0))
    shrunk = where(real < -lambd, real + bias, where(real > lambd, real - bias, 0))
    return converted(shrunk, to=x.dtype)


def _clip(x: Value, low: Value, high: Value) -> Value:
    return least(greatest(x, low), high)


def _clip_between_numbers(x: Value, low: Value, high: Value) -> Value:
    return minimum(high, maximum(low, x))


lower_as_maps({"Relu": relu}, NUMBERS, since=6)
lower_as_maps({"HardSwish": _hard_swish, "Mish": _mish}, FLOATS)
lower_as_maps({"Softplus": softplus, "Softsign": softsign}, FLOATS)

_WITH_ALPHA: dict[str, Callable[..., Value]] = {
    "Celu": _celu,
    "Elu": elu,
    "LeakyRelu": leaky_relu,
    "Swish": swish,
    "ThresholdedRelu": _thresholded_relu,
}


@lowers_elementwise(*_WITH_ALPHA, since=6, types=FLOATS)
def with_alpha(p: Program, x: Tensor, *, alpha: float, node: ir.Node) -> Tensor:
    if node.op_type == "Celu" and alpha == 0:
        raise ValueError("alpha cannot be 0")
    return p.map(_WITH_ALPHA[node.op_type], x, alpha=alpha)


@lowers_elementwise("Selu", since=6, types=FLOATS)
def selu(p: Program, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return p.map(_selu, x, alpha=alpha, gamma=gamma)


@lowers_elementwise("HardSigmoid", since=6, types=FLOATS)
def lower_hard_sigmoid(p: Program, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return p.map(hard_sigmoid, x, alpha=alpha, beta=beta)


@lowers_elementwise("Shrink", types=NUMBERS)
def shrink(p: Program, x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return p.map(_shrink, x, bias=bias, lambd=lambd)


def _require_within(p: Program, part: Tensor, x: Tensor, name: str) -> None:
    reason = f"its {name} does not broadcast to its input"
    p.require(int(part.rank <= x.rank), reason)
    for size, wanted in zip(reversed(part.shape), reversed(x.shape)):
        p.require(sizes.either(sizes.equal(size, 1), sizes.equal(size, wanted)), reason)


@lowers_elementwise("PRelu", since=7, types=NUMBERS)
def prelu(p: Program, x: Tensor, slope: Tensor) -> Tensor:
    _require_within(p, slope, x, "slope")
    return p.map(_prelu, *of_one_type(x, slope))


@lowers_elementwise("Clip", since=11, types=NUMBERS)
def clip(p: Program, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A bound that is left out is the finite extreme of the type that does the arithmetic."""
    of_one_type(x, *filter(None, (low, high)))
    dtype = computed_in(x.dtype)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    bounds = [
        Constant.of(extreme, dtype) if given is None else p.reshape(given, ())
        for given, extreme in ((low, limits.min), (high, limits.max))
    ]
    has_no_nan = all(b.constant is not None and b.constant == b.constant for b in bounds)
    return p.map(_clip_between_numbers if has_no_nan else _clip, x, *bounds)


@lowers_elementwise("Clip", since=6, until=10, types=FLOATS)
def clip_by_attributes(p: Program, x: Tensor, *, min: float, max: float) -> Tensor:
    return p.map(_clip, x, *(Constant.of(bound, computed_in(x.dtype)) for bound in (min, max)))


def named_activation(p: Program, y: Tensor, name: str, numbers: Sequence[float]) -> Tensor:
    """As ONNX Runtime's fused operators name it."""
    plain = {"Relu": relu, "Sigmoid": functions.sigmoid, "Tanh": functions.tanh}
    match name, numbers:
        case "", []:
            return y
        case _, [] if name in plain:
            return p.map(plain[name], y)
        case "LeakyRelu", [alpha]:
            return p.map(leaky_relu, y, alpha=alpha)
        case "HardSigmoid", [alpha, beta]:
            return p.map(hard_sigmoid, y, alpha=alpha, beta=beta)
        case "Clip", [low, high]:
            return clip_by_attributes(p, y, min=low, max=high)
    raise Unsupported(f"its activation is {name!r} with {len(numbers)} parameters")


def _gelu_of(approximate: str) -> Callable[[Value], Value]:
    check_choice("approximate", approximate, "none", "tanh")
    return tanh_gelu if approximate == "tanh" else gelu


@lowers_elementwise("Gelu", types=FLOATS)
def lower_gelu(p: Program, x: Tensor, *, approximate: str = "none") -> Tensor:
    return p.map(_gelu_of(approximate), x)


@lowers("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT, types=FLOATS)
def biased_gelu(p: Program, x: Tensor, bias: Tensor | None = None, *, node: ir.Node) -> Tensor:
    total = x
    if bias is not None:
        if bias.rank != 1 or not x.rank:
            raise ValueError("its bias must be a vector, along the input's last axis")
        p.same(bias.shape[0], x.shape[-1], "its bias is not as long as the input's last axis")
        total = p.map(add, *of_one_type(x, bias), dtype=computed_in(x.dtype))
    return p.map(tanh_gelu if node.op_type == "FastGelu" else gelu, total, dtype=x.dtype)


@lowers("QuickGelu", domain=MICROSOFT, types=FLOATS)
def quick_gelu(p: Program, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return p.map(swish, x, alpha=alpha)


@lowers_elementwise("GeGLU", "SwiGLU", types=FLOATS)
def gated(
    p: Program,
    gate: Tensor,
    x: Tensor,
    *,
    approximate: str = "none",
    alpha: float = 1.0,
    node: ir.Node,
) -> Tensor:
    reason, wide = "its inputs' shapes differ", computed_in(x.dtype)
    of_one_type(gate, x)
    p.same(gate.rank, x.rank, reason)
    for one, other in zip(gate.shape, x.shape):
        p.same(one, other, reason)
    if node.op_type == "GeGLU":
        opened = p.map(_gelu_of(approximate), gate, dtype=wide)
    else:
        opened = p.map(swish, gate, dtype=wide, alpha=alpha)
    return p.map(multiply, opened, x, dtype=x.dtype)
