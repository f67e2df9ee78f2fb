"""Refusing the forms of an operator that its kernel does not compute."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from ortcore.plugin import attributes, input_at


def only(
    *, without: Mapping[int, str] | None = None, **supported: Any
) -> Callable[[ir.Node], str | None]:
    """A kernel's `check`: inputs that must be absent, and the one value of some attributes."""

    def check(node: ir.Node) -> str | None:
        given = attributes(node)
        for name, value in supported.items():
            if given.get(name, value) != value:
                return f"{node.op_type} with {name}={given[name]!r} is not supported"
        for position, name in (without or {}).items():
            if input_at(node, position) is not None:
                return f"{node.op_type} with the input {name} is not supported"
        return None

    return check
