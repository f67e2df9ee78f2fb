"""The registry of builders, and what they ask of their nodes."""

from typing import Any

import onnx_ir as ir

from ortcore.plugin import KernelRegistry, Unsupported, static_shape
from ortcore_qnn.binding.spec import Shape
from ortcore_qnn.lowering.operand import Malformed, Operand

MICROSOFT = "com.microsoft"

BUILDERS = KernelRegistry({"": 29, MICROSOFT: 1})
builder = BUILDERS.register


def result_shape(node: ir.Node, position: int = 0) -> Shape:
    if (shape := static_shape(node.outputs[position])) is None:
        raise Unsupported("the shape of its result depends on data", "shape")
    return shape


def integers(operand: Operand | None, what: str, default: Any = None) -> Any:
    """A constant input as a list. `default` may be the attribute that it has replaced."""
    return default if operand is None else operand.known(what).ravel().tolist()


def require_per_channel(channels: int, *vectors: Operand | None) -> None:
    if any(vector and vector.shape != (channels,) for vector in vectors):
        raise Unsupported("a parameter does not have one entry for each channel", "shape")


def require_known(name: str, value: object, *known: object) -> None:
    if value not in known:
        raise Malformed(f"{name}={value!r} is unknown")
