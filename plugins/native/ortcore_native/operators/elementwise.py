"""Registering operators that are one function of their inputs' elements."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import onnx_ir as ir

from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ELEMENTWISE, lowers
from ortcore_native.lowering.tensors import Tensor

Lowering = Callable[..., Tensor]


def lowers_elementwise(*op_types: str, **rules: Any) -> Callable[[Lowering], Lowering]:
    """`lowers`, for standard operators whose result is `p.map` of their inputs."""
    ELEMENTWISE.update(op_types)
    return lowers(*op_types, **rules)


def lower_as_maps(
    functions: Mapping[str, Callable[..., Any]],
    types: Collection[ir.DataType],
    *,
    since: int = 1,
    **keywords: Any,
) -> None:
    """For operators with no attributes, whose inputs have one type. `p.map` gets the keywords."""

    @lowers_elementwise(*functions, since=since, types=types)
    def mapped(p: Program, *inputs: Tensor, node: ir.Node) -> Tensor:
        return p.map(functions[node.op_type], *of_one_type(*inputs), **keywords)


def of_one_type(*inputs: Tensor) -> tuple[Tensor, ...]:
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise ValueError(f"its inputs' types differ: {', '.join(str(x.dtype) for x in inputs)}")
    return inputs


def check_choice(name: str, given: Hashable, *allowed: Hashable) -> None:
    if given not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {given!r}")
