"""Unary and binary operators, and activations."""

import numpy as np

from tests.differential.draw import is_float, is_integer
from tests.differential.registry import generates


def _pair(draw, dtype, other_dtype=None, **options):
    shape = draw.shape()
    return (
        draw.tensor(draw.broadcastable(shape), dtype, **options),
        draw.tensor(draw.broadcastable(shape), other_dtype or dtype, **options),
    )


@generates("Abs", "BitwiseNot", "Ceil", "Floor", "IsNaN", "Neg", "Not", "Relu", "Round", "Sign")
def exact_function(draw):
    return draw.node(draw.tensor(draw.shape(), draw.dtype()), slack=0)


@generates("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan")
@generates("Erf", "Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Sqrt", "Tanh")
@generates("HardSwish", "Mish", "Sigmoid", "Softplus", "Softsign")
def real_function(draw):
    scale = draw.choice([0.5, 3.0])
    return draw.node(draw.tensor(draw.shape(), draw.dtype(where=is_float), scale=scale))


@generates("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu")
def activation(draw):
    attributes = {
        name: draw.choice([None, 0.25, 2.0, -0.5]) for name in sorted(draw.schema.attributes)
    }
    return draw.node(draw.tensor(draw.shape(), draw.dtype()), **attributes)


@generates("Gelu")
def gelu(draw):
    approximate = draw.choice([None, "none", "tanh"])
    return draw.node(draw.tensor(draw.shape(), draw.dtype()), approximate=approximate, slack=2)


@generates("GeGLU", "SwiGLU")
def gated(draw):
    shape, dtype = draw.shape(), draw.dtype()
    form = {"alpha": 0.5} if draw.op_type == "SwiGLU" else {"approximate": "tanh"}
    return draw.node(
        draw.tensor(shape, dtype),
        draw.tensor(shape, dtype, special=False),
        **draw.choice([form, {}]),
    )


@generates("Shrink")
def shrink(draw):
    x = draw.tensor(draw.shape(), dtype := draw.dtype(), special=is_float(dtype))
    return draw.node(x, bias=draw.maybe(1.0), lambd=draw.maybe(1.5))


@generates("IsInf")
def is_inf(draw):
    x = draw.tensor(draw.shape(), draw.dtype())
    return draw.node(x, detect_negative=draw.flag(), detect_positive=draw.flag())


@generates("Clip")
def clip(draw):
    dtype = draw.dtype()
    low, high = (draw.maybe(draw.tensor((), dtype, special=False), 0.7) for _ in range(2))
    return draw.node(draw.tensor(draw.shape(), dtype), min=low, max=high)


@generates("PRelu")
def prelu(draw):
    shape, dtype = draw.shape(), draw.dtype()
    slope = draw.tensor(draw.broadcastable(shape), dtype, special=False)
    return draw.node(draw.tensor(shape, dtype), slope)


@generates("Add", "Sub", "Mul", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
@generates("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def binary(draw):
    return draw.node(*_pair(draw, draw.dtype()))


@generates("Div", "Mod")
def division(draw):
    dtype = draw.dtype()
    a, b = _pair(draw, dtype)
    by_zero = is_integer(dtype) and a.size > 0 and not b.all() and draw.chance(0.2)
    if is_integer(dtype) and not by_zero:
        b[b == 0] = 3
        # The one quotient that overflows, which stops some processors.
        a[a == np.iinfo(dtype).min] += 1
    if draw.op_type == "Div":
        return draw.node(a, b, invalid=by_zero)
    fmod = 1 if is_float(dtype) and draw.version < 28 else draw.flag()
    return draw.node(a, b, fmod=fmod, invalid=by_zero)


@generates("Pow")
def power(draw):
    dtype = draw.dtype()
    exponent_type = draw.dtype(1) if draw.version >= 12 else dtype
    base, exponent = _pair(draw, dtype, exponent_type, special=is_float(dtype), scale=2.0)
    if is_integer(dtype):
        exponent = np.asarray(abs(exponent.astype(float)).round().clip(0, 7), exponent_type)
    elif draw.chance(0.4):
        common = [0, 1, 2, 3, 4] + [0.5, -0.5, -1, -2] * is_float(exponent_type)
        exponent = np.array(draw.choice(common)).astype(exponent_type)
    return draw.node(base, exponent)


@generates("BitShift")
def bit_shift(draw):
    x, amount = _pair(draw, draw.dtype())
    if draw.version < 28:
        amount %= 8 * x.itemsize
    return draw.node(x, amount, direction=draw.choice(["LEFT", "RIGHT"]))


@generates("Max", "Mean", "Min", "Sum")
def variadic(draw):
    shape, dtype = draw.shape(), draw.dtype()
    shapes = [
        draw.broadcastable(shape) if draw.version >= 8 else shape for _ in range(draw.integer(1, 4))
    ]
    return draw.node(*(draw.tensor(shape, dtype) for shape in shapes), slack=4)


@generates("Where")
def where(draw):
    shape, dtype = draw.shape(), draw.dtype(1)
    types = (bool, dtype, dtype)
    return draw.node(*(draw.tensor(draw.broadcastable(shape), t) for t in types), slack=0)
