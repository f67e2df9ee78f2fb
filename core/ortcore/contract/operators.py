"""Operators that plugins and users define."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from ortcore.contract.errors import InvalidArgument

if TYPE_CHECKING:
    import onnx_ir as ir

# An output's element type and shape. Either may be None, as may any dimension.
TensorInfo: TypeAlias = tuple["ir.DataType | None", Sequence[int | None] | None]


@dataclass(frozen=True)
class Operator:
    """An operator that the standard does not define.

    `infer` gives each output's type and shape, so that the nodes after it can be claimed. It
    raises ValueError for a malformed node, which then reaches no provider.
    """

    domain: str
    op_type: str
    infer: Callable[[ir.Node], Sequence[TensorInfo]]
    required_inputs: tuple[int, ...] = (0,)
    required_attributes: tuple[str, ...] = ()
    max_inputs: int | None = None
    # Use `infer` even where the standard defines the operator, as its inference is not right.
    overrides_standard: bool = False
    # Set by `custom_op`: the last provider runs the operator with this function.
    function: Callable[..., Any] | None = None
    # Takes a prepared graph and the simplifier, and gives a copy in which other nodes stand for
    # this operator's. If it raises NeedsShapes they stay, and it is asked again with a call's.
    expand: Callable[[ir.Graph, Any], ir.Graph] | None = None


def as_operator(definition: Operator | Callable[..., Any]) -> Operator:
    operator = getattr(definition, "ortcore_operator", definition)
    if not isinstance(operator, Operator):
        raise InvalidArgument(f"{definition!r} is not decorated with ortcore.custom_op.")
    return operator
