"""Arithmetic on shapes, which the driver does in registers instead of launching kernels."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, attributes, element_type
from ortcore_native.language import BOOL, I32, I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.tensors import Known, Tensor

_TYPES = (I64, I32, BOOL)
_MAX_ITEMS = 64

_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: sizes.maximum(a, -a),
    "Min": lambda *all: functools.reduce(sizes.minimum, all),
    "Max": lambda *all: functools.reduce(sizes.maximum, all),
    "Equal": sizes.equal,
    "Less": sizes.less,
    "Greater": lambda a, b: sizes.less(b, a),
    "LessOrEqual": lambda a, b: sizes.less(a, b + 1),
    "GreaterOrEqual": lambda a, b: sizes.less(b, a + 1),
    "Not": lambda a: sizes.equal(a, 0),
    "And": lambda a, b: sizes.sealed(a * b),
    "Or": sizes.either,
    "Where": sizes.select,
}


def evaluate(p: Program, node: ir.Node, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """The node's result as sizes, if its operands are sizes and small constants."""
    given = [x for x in inputs if x is not None]
    if node.domain or len(node.outputs) != 1 or not given or not all(map(_is_known, given)):
        return None
    dtype = element_type(node.outputs[0])
    if dtype not in _TYPES:
        return None
    operands = [x and np.array(p.integers(x), object).reshape(x.shape) for x in inputs]  # type: ignore[arg-type]
    if node.op_type in _ELEMENTWISE:
        result = np.frompyfunc(_ELEMENTWISE[node.op_type], len(operands), 1)(*operands)
    elif node.op_type in ("Div", "Mod"):
        result = _divided(p, node, *operands)
    elif node.op_type == "Cast":
        result = np.frompyfunc(lambda a: 1 - sizes.equal(a, 0) if dtype == BOOL else a, 1, 1)(
            *operands
        )
    elif all(x.constant is not None for x in given[1:]) or node.op_type == "Concat":
        result = _moved(node.op_type, attributes(node), *operands)
    else:
        return None
    if result is None or np.size(result) > _MAX_ITEMS:
        return None
    for item in np.ravel(result):
        if (
            isinstance(item, int)
            and dtype != BOOL
            and not np.iinfo(dtype).min <= item <= np.iinfo(dtype).max
        ):
            return None  # A kernel wraps it around.
        if dtype == I32:
            p.require(
                sizes.less(-(2**31) - 1, item) * sizes.less(item, 2**31), "a size overflows int32"
            )
    return Known.of(result, dtype)


def _is_known(x: Tensor) -> bool:
    is_small = x.constant is not None and x.constant.size <= _MAX_ITEMS
    return isinstance(x, Known) or (is_small and x.dtype in _TYPES)


def _divided(p: Program, node: ir.Node, a: Any, b: Any) -> Any:
    """Rounding down and rounding toward zero agree where no operand is negative."""
    if not all(sizes.at_most(0, x) for x in (*a.flat, *b.flat)) or any(x == 0 for x in b.flat):
        return None
    for divisor in b.flat:
        p.require(sizes.less(0, divisor), "it divides by zero")

    def divide(x: Dim, y: Dim) -> Dim:
        exact = sizes.quotient(x, y)
        whole = x // y if exact is None else exact
        return whole if node.op_type == "Div" else sizes.sealed(x - whole * y, is_natural=True)

    return np.frompyfunc(divide, 2, 1)(a, b)


def _moved(op_type: str, given: dict[str, Any], x: Any, *rest: Any) -> Array | None:
    lists = [None if operand is None else operand.ravel().tolist() for operand in rest]
    axes = given.get("axes") or (lists[0] if lists else None)
    try:
        if op_type == "Concat":
            return np.concatenate([x, *rest], given["axis"])
        if op_type == "Gather":
            return np.array(np.take(x, rest[0].astype(np.int64), given["axis"]), object)
        if op_type == "Unsqueeze" and axes:
            return np.expand_dims(x, tuple(axes))
        if op_type == "Squeeze":
            return np.squeeze(x, tuple(axes) if axes else None)
        if op_type == "Reshape" and lists[0] is not None and 0 not in lists[0]:
            return x.reshape(lists[0])
        if op_type == "ReduceProd" and x.ndim == 1 and axes in ((0,), [0], (-1,), [-1]):
            return np.array(np.prod(x, keepdims=bool(given["keepdims"])), object)
        if op_type == "Slice" and x.ndim == 1:
            starts, ends, _, steps = [*(lists or [given["starts"], given["ends"]]), None, None][:4]
            if starts and ends and len(starts) == 1 and (steps or [1])[0] > 0:
                return x[starts[0] : ends[0] : (steps or [1])[0]]
    except (IndexError, ValueError):
        return None  # The general lowering reports it.
    return x if op_type == "Identity" else None
