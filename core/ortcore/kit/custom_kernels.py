"""Kernels that run `custom_op` functions, and check what those return."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import RuntimeException
from ortcore.contract.operators import Operator
from ortcore.contract.types import Value
from ortcore.graph.nodes import attributes, dims, numpy_dtype, tensor_dtype
from ortcore.kit.registry import Kernel

_ANY_VERSION = 2**63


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
