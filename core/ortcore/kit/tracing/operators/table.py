"""The table of operators that are planned. Each takes the trace, then the node's inputs."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ortcore.graph.nodes import attributes, is_read
from ortcore.kit.registry import KernelRegistry
from ortcore.kit.view_kernels import NEWEST_OPSET

MICROSOFT = "com.microsoft"


_T = ir.DataType
FLOATS = (_T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE)
WIDE_INTEGERS = (_T.INT32, _T.INT64, _T.UINT32, _T.UINT64)
INTEGERS = (_T.INT8, _T.INT16, _T.UINT8, _T.UINT16, *WIDE_INTEGERS)
NUMBERS = (*FLOATS, *INTEGERS)

traced_kernels = KernelRegistry(newest={"": NEWEST_OPSET, MICROSOFT: 1})
register = traced_kernels.register


def plain_form(
    *, inputs: int | None = None, outputs: int | None = None, **only: Any
) -> Callable[[ir.Node], str | None]:
    """A check that only so many inputs and outputs are used, and of some attributes one value."""

    def check(node: ir.Node) -> str | None:
        extra = [*node.inputs[inputs:]] if inputs else []
        extra += [value for value in node.outputs[outputs:] if is_read(value)] if outputs else []
        if name := next((value.name for value in extra if value and value.name), None):
            return f"the {node.op_type} kernel has no place for {name!r}"
        given = attributes(node)
        other = [name for name, value in only.items() if given.get(name, value) != value]
        return f"the {node.op_type} kernel has no {other[0]}={given[other[0]]!r}" if other else None

    return check
