"""Defining an operator as a Python function over NumPy arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import InvalidArgument
from ortcore.contract.operators import Operator, TensorInfo
from ortcore.graph.nodes import input_at, tensor_dtype
from ortcore.graph.schemas import find_schema, newest_opsets

Function = TypeVar("Function", bound=Callable[..., Any])


def custom_op(
    domain: str,
    op_type: str | None = None,
    *,
    outputs: Sequence[Any] | None = None,
    infer: Callable[[ir.Node], Sequence[TensorInfo]] | None = None,
) -> Callable[[Function], Function]:
    """Mark a function as an operator, for `register_custom_op` or a plugin's `ortcore_operators`.

    It takes the node's inputs by position and its attributes by keyword, and returns an array or
    a tuple of arrays.

    Args:
        op_type: by default the function's name.
        outputs: each output's NumPy type. By default the type that the model declares for it, or
            else that of the first input.
        infer: gives each output's type and shape, instead of `outputs`.
    """
    if not isinstance(domain, str):
        raise TypeError('custom_op needs a domain, as in @custom_op("com.example")')

    def decorate(function: Function) -> Function:
        name = op_type or function.__name__
        if find_schema(domain, name, newest_opsets().get(domain, 0)):
            raise InvalidArgument(f"{name} is a standard operator; use a domain of your own.")
        types = [_element_type(dtype) for dtype in outputs or ()]
        infer_outputs = infer or functools.partial(infer_like_first_input, types)
        operator = Operator(domain, name, infer_outputs, required_inputs=(), function=function)
        function.ortcore_operator = operator  # type: ignore[attr-defined]
        return function

    return decorate


def _element_type(dtype: Any) -> ir.DataType:
    is_text = np.dtype(dtype).kind in "OU"
    return ir.DataType.STRING if is_text else ir.DataType.from_numpy(np.dtype(dtype))


def infer_like_first_input(types: Sequence[ir.DataType], node: ir.Node) -> list[TensorInfo]:
    like_input = tensor_dtype(input_at(node, 0))
    found: Sequence[ir.DataType | None] = types or [
        tensor_dtype(v) if v.type else like_input for v in node.outputs
    ]
    return [(dtype, None) for dtype in found]
