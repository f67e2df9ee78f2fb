"""For providers that translate nodes to the operations of another compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.provider import Context, Refusal
from ortcore.graph.cut import extract
from ortcore.graph.nodes import numpy_dtype, tensor_dtype
from ortcore.graph.schemas import find_schema


class Unsupported(Exception):
    """Why a node cannot be translated. `code` is that of a `Refusal`."""

    def __init__(self, reason: str, code: str = "attribute") -> None:
        super().__init__(reason)
        self.code = code

    def refusal(self, node: ir.Node) -> Refusal:
        return Refusal(node, self.code, str(self))


def element_type(value: ir.Value | None) -> np.dtype[Any]:
    """The NumPy type of a tensor. Raises `Unsupported` for any other value."""
    if (dtype := tensor_dtype(value)) is None:
        raise Unsupported(f"{value and value.name!r} is not known to be a tensor", "type")
    return numpy_dtype(dtype)


def has_definition(node: ir.Node) -> bool:
    """Whether ONNX defines the node's operator as a function of other operators."""
    schema = find_schema(node.domain, node.op_type, node.version or 0)
    return schema is not None and schema.is_function


def definition_of(
    node: ir.Node, wanted: Sequence[ir.Value], context: Context, expand: Callable[[ir.Node], bool]
) -> ir.Graph:
    """A graph that computes the `wanted` outputs of `node`, from inputs of the same names.

    Each node for which `expand` holds is replaced by its definition, at any depth.
    """
    try:
        graph = context.simplify(extract([node], wanted), expand=expand)
    except InvalidGraph as error:  # Some definitions hold only for float32.
        reason = f"its definition does not apply, as it lacks these types: {error}"
        raise Unsupported(reason, "type") from error
    if any(inner.op_type == node.op_type for inner in graph):
        raise Unsupported(f"ONNX gives no definition for this form of {node.op_type}", "operator")
    return graph
