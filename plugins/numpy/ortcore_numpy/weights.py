"""Work that depends only on a node's weights, done once when they are constants."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

from ortcore.plugin import input_at
from ortcore_numpy.arrays import widened
from ortcore_numpy.table import register

Prepared = TypeVar("Prepared")
Function = TypeVar("Function", bound=Callable[..., Any])


def once_if_constant(
    prepare: Callable[..., Prepared], node: ir.Node, *positions: int
) -> Callable[..., Prepared]:
    """`prepare`, which keeps its first result if the inputs at `positions` never change.

    It waits for the first call, so it works on the arrays of whichever device runs the node.
    """
    values = (input_at(node, position) for position in positions)
    if any(value is not None and value.const_value is None for value in values):
        return prepare
    kept: list[Prepared] = []

    def first_result(*arguments: Any) -> Prepared:
        if not kept:
            kept[:] = [prepare(*arguments)]
        return kept[0]

    return first_result


def register_with_weights(
    op_type: str, prepare: Callable[..., Any] = widened, at: tuple[int, ...] = (1,), **details: Any
) -> Callable[[Function], Function]:
    """As `register`, for a kernel that takes `prepare(*inputs at these positions)` as the first.

    By default that is its second input in at least float32. Constants are prepared once.
    """

    def prepared(inputs: tuple[Any, ...]) -> Any:
        return prepare(*[inputs[position] if position < len(inputs) else None for position in at])

    def decorate(kernel: Function) -> Function:
        def bind(*, node: ir.Node, **attributes: Any) -> Callable[..., Any]:
            weights, place = once_if_constant(prepared, node, *at), at[0]
            bound = functools.partial(kernel, **attributes)
            return lambda *inputs: bound(*inputs[:place], weights(inputs), *inputs[place + 1 :])

        # The registry reads from the signature which attributes a kernel knows.
        own = inspect.signature(kernel).parameters.values()
        node = inspect.signature(bind).parameters["node"]
        parameters = [node, *(p for p in own if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD))]
        vars(bind)["__signature__"] = inspect.Signature(parameters)
        register(op_type, factory=True, **details)(bind)
        return kernel

    return decorate
