"""Operators that work element by element. They give expressions, so chains of them fuse."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.graph.nodes import numpy_dtype
from ortcore.kit.operands import check_choice, extremes
from ortcore.kit.tracing.expressions import FLOAT64, DType, Tensor, is_float, wide
from ortcore.kit.tracing.operators.table import FLOATS, INTEGERS, MICROSOFT, NUMBERS, register
from ortcore.kit.tracing.trace import Trace

BOOL = np.dtype(np.bool_)

_LIBM = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"),
    *("Tanh", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Ceil", "Floor"),
)
_OF_FLOATS = {
    **{op_type: op_type.lower() + "({0})" for op_type in _LIBM},
    "Round": "rint({0})",
    "Reciprocal": "W(1) / {0}",
    "Sigmoid": "sigmoid({0})",
    "Softplus": "softplus({0})",
    "Softsign": "{0} / (W(1) + fabs({0}))",
    "Mish": "{0} * tanh(softplus({0}))",
    "HardSwish": "{0} * clamp({0} / W(6) + W(0.5), W(0), W(1))",
}
_OF_ANY = {
    "Neg": "-{0}",
    "Sign": "pick({0} > 0, W(1), pick({0} < 0, W(-1), {0}))",
    "Relu": "pick({0} < 0, W(0), {0})",
    "Not": "{0} == 0",
    "BitwiseNot": "~{0}",
}
_ARITHMETIC = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "And": "&", "Or": "|", "Xor": "!="},
    **{"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"},
}
_COMPARISONS = {
    "Equal": "==",
    "Less": "<",
    "LessOrEqual": "<=",
    "Greater": ">",
    "GreaterOrEqual": ">=",
}

# The formula of Add, which layer normalisation looks for.
ADDITION = "{0} + {1}"
GELUS = {"none": "gelu_erf({0})", "tanh": "gelu_tanh({0})"}


def check_same_type(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise Declined(f"the inputs must have one type, not {first.dtype} and {other.dtype}")


def _operator(formula: str, dtype: DType | None = None) -> Callable[..., Tensor]:
    def operator(trace: Trace, *operands: Tensor) -> Tensor:
        check_same_type(*operands)
        return trace.apply(formula, *operands, dtype=dtype)

    return operator


add, multiply = _operator(ADDITION), _operator("{0} * {1}")

for _op_type, _formula in _OF_FLOATS.items():
    register(_op_type, types=FLOATS)(_operator(_formula))
for _op_type, _formula in _OF_ANY.items():
    register(_op_type)(_operator(_formula))
# Before version 7 these broadcast by rules of their own.
for _op_type, _sign in _ARITHMETIC.items():
    register(_op_type, since=7)(_operator(f"{{0}} {_sign} {{1}}"))
for _op_type, _sign in _COMPARISONS.items():
    register(_op_type, since=7)(_operator(f"{{0}} {_sign} {{1}}", BOOL))
register("Abs", types=FLOATS)(_operator("fabs({0})"))
register("Abs", types=INTEGERS)(_operator("pick({0} < 0, W(-{0}), {0})"))
register("IsNaN")(_operator("{0} != {0}", BOOL))


@register("IsInf")
def is_inf(
    trace: Trace, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    # Nothing equals NaN.
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return trace.apply("({0} == {1}) | ({0} == {2})", x, low, high, dtype=BOOL)


def _divisor(divisor: Tensor) -> str:
    """A divisor that is known not to be zero spares the run its wait for the flag."""
    return "{1}" if isinstance(divisor, np.ndarray) and divisor.all() else "nonzero({1})"


@register("Div", since=7)
def divide(trace: Trace, x: Tensor, y: Tensor) -> Tensor:
    formula = "{0} / {1}" if is_float(x.dtype) else f"quotient({{0}}, {_divisor(y)})"
    return _operator(formula)(trace, x, y)


@register("Mod")
def modulo(trace: Trace, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    check_choice("fmod", fmod, 0, 1)
    formula = "fmod({0}, {1})" if is_float(x.dtype) else f"leftover({{0}}, {_divisor(y)})"
    if not fmod:
        formula = f"with_sign_of_divisor({formula}, {{1}})"
        formula = f"copysign({formula}, {{1}})" if is_float(x.dtype) else formula
    return _operator(formula)(trace, x, y)


@register("Pow", since=7, types=FLOATS)
def power(trace: Trace, x: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in (2, 3, 4):
        return trace.apply(" * ".join(["{0}"] * int(exponent.item())), x, exponent)
    # As a float, a large integer exponent would lose the parity that decides the sign.
    is_narrow = is_float(exponent.dtype) and exponent.dtype != FLOAT64
    formula = "pow({0}, W({1}))" if is_narrow else "wide_pow({0}, {1})"
    return trace.apply(formula, x, exponent)


@register("BitShift")
def bit_shift(trace: Trace, x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    check_choice("direction", direction, "LEFT", "RIGHT")
    # Devices leave a shift by the whole width undefined, or take it modulo the width.
    is_short = f"u64({{1}}) < {8 * x.dtype.itemsize}"
    if direction == "LEFT":
        return _operator(f"pick({is_short}, W(u64({{0}}) << {{1}}), W(0))")(trace, x, amount)
    return _operator(f"pick({is_short}, W({{0}} >> {{1}}), W(-({{0}} < 0)))")(trace, x, amount)


@register("Max", "Min", since=6)
def extreme(trace: Trace, *inputs: Tensor, node: ir.Node) -> Tensor:
    pick = _operator(f"{node.op_type.lower()}imum({{0}}, {{1}})")
    return functools.reduce(functools.partial(pick, trace), inputs)


def _wide_sum(trace: Trace, inputs: tuple[Tensor, ...]) -> Tensor:
    check_same_type(*inputs)
    dtype = wide(inputs[0].dtype)
    return functools.reduce(lambda x, y: trace.apply(ADDITION, x, y, dtype=dtype), inputs)


@register("Sum", since=6, types=FLOATS)
def total(trace: Trace, *inputs: Tensor) -> Tensor:
    return trace.converted(_wide_sum(trace, inputs), inputs[0].dtype)


@register("Mean", since=6, types=FLOATS)
def mean(trace: Trace, *inputs: Tensor) -> Tensor:
    return trace.apply("{0} / {1}", _wide_sum(trace, inputs), len(inputs), dtype=inputs[0].dtype)


@register("Where")
def where(trace: Trace, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    check_same_type(x, y)
    return trace.apply("pick({2}, {0}, {1})", x, y, condition)


# `saturate` and `round_mode` concern only float8 and its kin, which are refused.
@register("Cast", since=6)
def cast(trace: Trace, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return trace.converted(x, numpy_dtype(to))


@register("CastLike")
def cast_like(
    trace: Trace, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return trace.converted(x, like.dtype)


@register("Clip", since=11, types=NUMBERS)
def clip(trace: Trace, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    check_same_type(x, low, high)
    bounds: list[Tensor] = []
    for bound, default in zip((low, high), extremes(wide(x.dtype))):
        if bound is None:
            bounds.append(np.array(default, wide(x.dtype)))
        elif bound.size != 1:
            raise Declined(f"min and max must be scalars, not of shape {bound.shape}")
        else:
            bounds.append(trace.scalar(bound))
    return trace.apply("clamp({0}, {1}, {2})", x, *bounds)


@register("Clip", since=6, until=10, types=FLOATS)
def clip_6(trace: Trace, x: Tensor, *, min: float, max: float) -> Tensor:
    return trace.apply("clamp({0}, {1}, {2})", x, min, max)


@register("PRelu", since=7)
def prelu(trace: Trace, x: Tensor, slope: Tensor) -> Tensor:
    y = _operator("pick({0} < 0, W({0} * {1}), {0})")(trace, x, slope)
    if y.shape != x.shape:
        raise Declined(f"a slope of shape {slope.shape} does not broadcast to {x.shape}")
    return y


@register("LeakyRelu", since=6, types=FLOATS)
def leaky_relu(trace: Trace, x: Tensor, *, alpha: float) -> Tensor:
    return trace.apply("pick({0} < 0, {0} * {1}, {0})", x, alpha)


@register("ThresholdedRelu", types=FLOATS)
def thresholded_relu(trace: Trace, x: Tensor, *, alpha: float) -> Tensor:
    return trace.apply("pick({0} > {1}, {0}, W(0))", x, alpha)


@register("Elu", "Selu", since=6, types=FLOATS)
def elu(trace: Trace, x: Tensor, *, alpha: float, gamma: float = 1.0) -> Tensor:
    return trace.apply("{2} * pick({0} < 0, {1} * expm1({0}), {0})", x, alpha, gamma)


@register("Celu", types=FLOATS)
def celu(trace: Trace, x: Tensor, *, alpha: float) -> Tensor:
    if alpha == 0:
        raise Declined("alpha cannot be 0")
    return trace.apply("maximum(W(0), {0}) + minimum(W(0), {1} * expm1({0} / {1}))", x, alpha)


@register("HardSigmoid", since=6, types=FLOATS)
def hard_sigmoid(trace: Trace, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return trace.apply("clamp({0} * {1} + {2}, W(0), W(1))", x, alpha, beta)


@register("Swish", types=FLOATS)
def swish(trace: Trace, x: Tensor, *, alpha: float) -> Tensor:
    return trace.apply("{0} * sigmoid({0} * {1})", x, alpha)


@register("QuickGelu", domain=MICROSOFT, types=FLOATS)
def quick_gelu(trace: Trace, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(trace, x, alpha=alpha)


@register("Gelu", types=FLOATS)
@register("Gelu", domain=MICROSOFT, types=FLOATS)
def gelu(trace: Trace, x: Tensor, *, approximate: str = "none") -> Tensor:
    check_choice("approximate", approximate, *GELUS)
    return trace.apply(GELUS[approximate], x)


@register("BiasGelu", "FastGelu", domain=MICROSOFT, types=FLOATS)
def biased_gelu(trace: Trace, x: Tensor, bias: Tensor | None = None, *, node: ir.Node) -> Tensor:
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    if bias is None:
        return gelu(trace, x, approximate=approximate)
    check_same_type(x, bias)
    if bias.ndim != 1 or bias.shape != x.shape[-1:]:
        raise Declined(f"a bias of shape {bias.shape} does not fit the last axis of {x.shape}")
    total = trace.apply(ADDITION, x, bias, dtype=wide(x.dtype))
    return trace.apply(GELUS[approximate], total, dtype=x.dtype)
