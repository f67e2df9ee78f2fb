"""Custom operators written as Python functions over NumPy arrays."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import InvalidArgument, RuntimeException
from ortcore.contract.operators import Operator, TensorInfo
from ortcore.contract.types import Value
from ortcore.graph.nodes import attributes, dims, input_at, numpy_dtype, tensor_dtype
from ortcore.graph.schemas import find_schema, newest_opsets
from ortcore.planning.registry import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])
_ANY_VERSION = 2**63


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


def as_operator(definition: Operator | Callable[..., Any]) -> Operator:
    operator = getattr(definition, "ortcore_operator", definition)
    if not isinstance(operator, Operator):
        raise InvalidArgument(f"{definition!r} is not decorated with ortcore.custom_op.")
    return operator


def custom_kernels(operators: Iterable[Operator]) -> list[Kernel]:
    return [
        Kernel(
            operator.domain,
            operator.op_type,
            0,
            _ANY_VERSION,
            {},
            functools.partial(_bind, operator.function),
            is_factory=True,
            check=functools.partial(_misfit, operator.function),
        )
        for operator in operators
        if operator.function
    ]


def _element_type(dtype: Any) -> ir.DataType:
    is_text = np.dtype(dtype).kind in "OU"
    return ir.DataType.STRING if is_text else ir.DataType.from_numpy(np.dtype(dtype))


def infer_like_first_input(types: Sequence[ir.DataType], node: ir.Node) -> list[TensorInfo]:
    like_input = tensor_dtype(input_at(node, 0))
    found: Sequence[ir.DataType | None] = types or [
        tensor_dtype(v) if v.type else like_input for v in node.outputs
    ]
    return [(dtype, None) for dtype in found]


def _misfit(function: Callable[..., Any], node: ir.Node) -> str | None:
    try:
        inspect.signature(function).bind(*node.inputs, **node.attributes)
    except TypeError as error:
        return f"the node does not fit the signature of {function.__name__}: {error}"
    return None


def _bind(function: Callable[..., Any], /, *, node: ir.Node, **_: Any) -> Callable[..., Any]:
    given = attributes(node)
    expected = [(tensor_dtype(value), dims(value)) for value in node.outputs]

    def kernel(*inputs: Value) -> tuple[Value, ...]:
        results = function(*map(_read_only, inputs), **given)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) < len(expected):
            raise RuntimeException(f"it returned {len(results)} of its {len(expected)} outputs")
        return tuple(_checked(result, *info) for result, info in zip(results, expected))

    return kernel


def _read_only(value: Value) -> Value:
    if isinstance(value, list):
        return [_read_only(item) for item in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _checked(result: Value, dtype: ir.DataType | None, sizes: Sequence[int | None] | None) -> Value:
    """Later nodes were compiled for these types and shapes, so a mismatch must stop here."""
    if dtype is None:
        return result
    if result is None:
        raise RuntimeException("it returned None")
    array = np.asarray(result)
    array = array.astype(object) if array.dtype.kind == "U" else array
    if array.dtype != numpy_dtype(dtype):
        raise RuntimeException(
            f"it returned {array.dtype} for an output of {numpy_dtype(dtype)}. Cast the result, "
            "or state its type with custom_op(outputs=...)"
        )
    if sizes is not None and (
        len(sizes) != array.ndim or any(s not in (None, n) for s, n in zip(sizes, array.shape))
    ):
        raise RuntimeException(f"it returned shape {array.shape}, and `infer` promised {sizes}")
    # Read-only, so that an array which the function keeps is copied before a caller gets it.
    return _read_only(np.require(array, requirements="A"))
