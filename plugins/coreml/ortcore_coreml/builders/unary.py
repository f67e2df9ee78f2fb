"""Functions of one tensor, and casts."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import element_type
from ortcore_coreml.builders.table import FLOATS, builder, refuse_if
from ortcore_coreml.mil import guards, nans, shapes
from ortcore_coreml.mil.tensor import BOOL, INT, Tensor, op, storage_type


@builder("Sqrt", "Exp", "Erf", "Ceil", "Floor", "Sin", "Cos", "Tan", types=FLOATS)
@builder("Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Atanh", types=FLOATS)
def same_name(x: Tensor, *, node: ir.Node) -> Tensor:
    return op(node.op_type.lower(), x=x)


# MIL adds an epsilon to these operands unless told not to: 1e-4 for `inverse`.
@builder("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return op("inverse", x=x, epsilon=0.0)


@builder("Log")
def log(x: Tensor) -> Tensor:
    return op("log", x=x, epsilon=0.0)


@builder("Abs")
def absolute(x: Tensor) -> Tensor:
    if x.is_float:
        return op("abs", x=x)
    x = _negatable(x)
    return op("abs", x=x).within(0, max(map(abs, x.bounds)))


@builder("Neg")
def negative(x: Tensor) -> Tensor:
    x = x if x.is_float else _negatable(x)
    return (-x).within(-x.bounds[1], -x.bounds[0])


def _negatable(x: Tensor) -> Tensor:
    return guards.require(x, (1 - 2**31, 2**31 - 1), guards.OVERFLOW)


@builder("Sign")
def sign(x: Tensor) -> Tensor:
    return nans.restored(op("sign", x=x), x).within(-1, 1)


@builder("Round")
def round_to_even(x: Tensor) -> Tensor:
    """MIL's `round` does not say where halves go."""
    below = op("floor", x=x)
    fraction, half = x - below, below * 0.5
    is_odd = op("floor", x=half).differs(half)
    goes_up = (fraction > 0.5) | (fraction.equals(0.5) & is_odd)
    # Adding 1 would lose the sign of a result of -0.
    return shapes.where(goes_up, op("ceil", x=x), below)


@builder("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return x.differs(x)


@builder("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    if detect_negative and detect_positive:
        return op("abs", x=x).equals(np.inf)
    if detect_negative or detect_positive:
        return x.equals(np.inf if detect_positive else -np.inf)
    return x > np.inf


@builder("Cast", "CastLike")
def cast(x: Tensor, like: Tensor | None = None, *, node: ir.Node, **_: Any) -> Tensor:
    """The attributes are the result's type, and rounding rules for types that Core ML lacks."""
    dtype = element_type(node.outputs[0])
    if x.is_float and storage_type(dtype) == INT:
        guards.forbid_large(x)
        return guards.require(x.to(INT), guards.type_range(dtype), f"a value is not a {dtype}")
    return x.to(storage_type(dtype))


@builder("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@builder("Dropout", since=7)
def dropout(
    x: Tensor, rate: Tensor | None = None, training: Tensor | None = None, **_: Any
) -> tuple[Tensor, Tensor]:
    refuse_if(training and training.weights("training_mode").any(), "it is in training mode")
    return x, op("fill_like", ref_tensor=x, value=Tensor(np.ones((), BOOL)))
