"""Elementwise arithmetic and elementary functions."""

import math
from collections.abc import Callable
from typing import Any

from ortcore.plugin import match_nan_guard
from ortcore_training.gradients.table import Call, Tensors, flat, gradient_rule
from ortcore_training.gradients.tensor import Tensor

# Each function's gradient, from that of its result, its input and its result.
_FUNCTIONS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "Abs": lambda dy, x, y: dy * x.op("Sign"),
    "Acos": lambda dy, x, y: -dy / ((1 - x) * (1 + x)).op("Sqrt"),
    "Acosh": lambda dy, x, y: dy / ((x - 1) * (x + 1)).op("Sqrt"),
    "Asin": lambda dy, x, y: dy / ((1 - x) * (1 + x)).op("Sqrt"),
    "Asinh": lambda dy, x, y: dy / (x * x + 1).op("Sqrt"),
    "Atan": lambda dy, x, y: dy / (x * x + 1),
    "Atanh": lambda dy, x, y: dy / ((1 - x) * (1 + x)),
    "Cos": lambda dy, x, y: -dy * x.op("Sin"),
    "Cosh": lambda dy, x, y: dy * x.op("Sinh"),
    "Erf": lambda dy, x, y: dy * ((-x * x).op("Exp") * (2 / math.sqrt(math.pi))),
    "Exp": lambda dy, x, y: dy * y,
    "Expm1": lambda dy, x, y: dy * x.op("Exp"),
    "Identity": lambda dy, x, y: dy,
    "Log": lambda dy, x, y: dy / x,
    "Log1p": lambda dy, x, y: dy / (x + 1),
    "Neg": lambda dy, x, y: -dy,
    "Reciprocal": lambda dy, x, y: -dy * y * y,
    "Sigmoid": lambda dy, x, y: dy * (y * (1 - y)),
    "Sin": lambda dy, x, y: dy * x.op("Cos"),
    "Sinh": lambda dy, x, y: dy * x.op("Cosh"),
    "Softplus": lambda dy, x, y: dy * x.op("Sigmoid"),
    "Softsign": lambda dy, x, y: dy / (x.op("Abs") + 1) / (x.op("Abs") + 1),
    "Sqrt": lambda dy, x, y: dy / (y * 2),
    "Tan": lambda dy, x, y: dy * (y * y + 1),
    "Tanh": lambda dy, x, y: dy * (1 - y * y),
}

gradient_rule("Ceil", "Floor", "Round", "Sign", "Hardmax", "Shape", "Size")(flat)
gradient_rule("EyeLike", "Bernoulli", "RandomNormalLike", "RandomUniformLike")(flat)


@gradient_rule(*_FUNCTIONS)
def function(call: Call, dy: Tensor, x: Tensor) -> Tensor:
    return _FUNCTIONS[call.node.op_type](dy, x, call.y)


@gradient_rule("Cast", "CastLike")
def cast(call: Call, dy: Tensor, x: Tensor, like: Tensor | None = None, **_: Any) -> Tensors:
    return dy, None


@gradient_rule("Add", "Sum", broadcasts=True)
def add(call: Call, dy: Tensor, *terms: Tensor) -> Tensors:
    return [dy] * len(terms)


@gradient_rule("Mean", broadcasts=True)
def mean(call: Call, dy: Tensor, *terms: Tensor) -> Tensors:
    return [dy / len(terms)] * len(terms)


@gradient_rule("Sub", broadcasts=True)
def subtract(call: Call, dy: Tensor, a: Tensor, b: Tensor) -> Tensors:
    return dy, -dy


@gradient_rule("Mul", broadcasts=True)
def multiply(call: Call, dy: Tensor, a: Tensor, b: Tensor) -> Tensors:
    return dy * b, dy * a


@gradient_rule("Div", broadcasts=True)
def divide(call: Call, dy: Tensor, a: Tensor, b: Tensor) -> Tensors:
    da = dy / b
    return da, -da * call.y


@gradient_rule("Mod", broadcasts=True)
def modulo(call: Call, dy: Tensor, a: Tensor, b: Tensor, *, fmod: int) -> Tensors:
    return dy, dy * ((call.y - a) / b).op("Round")


@gradient_rule("Pow", broadcasts=True)
def power(call: Call, dy: Tensor, x: Tensor, exponent: Tensor) -> Tensors:
    known = exponent.constant
    if known is not None and known.size == 1 and known.item() in (2, 3):
        return dy * (x * 2 if known.item() == 2 else x * x * 3), None
    # At a base or an exponent of zero, the formulas would multiply zero by infinity.
    exponent = exponent.cast_like(x)
    lower = exponent.equals(0).where(0, exponent - 1)
    logarithm = x.equals(0).where(1, x).op("Log")
    return dy * (exponent * x.op("Pow", lower)), dy * (call.y * logarithm)


@gradient_rule("Max", "Min", "Clip", broadcasts=True)
def select(call: Call, dy: Tensor, *inputs: Tensor | None) -> Tensors:
    """The first input that equals the result gets its gradient."""
    gradients: list[Tensor | None] = []
    for x in inputs:
        chosen = x and x.equals(call.y)
        gradients.append(chosen and chosen.where(dy))
        dy = chosen.where(0, dy) if chosen else dy
    return gradients


@gradient_rule("Where", broadcasts=True)
def where(call: Call, dy: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Tensors:
    if match_nan_guard(call.node):  # The rule of the Softmax zeroes those rows.
        return None, None, dy
    return None, condition.where(dy), condition.where(0, dy)


@gradient_rule("Dropout")
def dropout(
    call: Call,
    dy: Tensor,
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if training is None or (training.constant is not None and not training.constant.any()):
        return dy
    kept = 1 - (ratio or call.graph.tensor(0.5)).widened()
    scale = (1 / training.where(kept, 1)).reshape([]).cast_like(dy)
    return call.output(1, "mask").where(dy * scale)
