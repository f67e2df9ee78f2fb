"""The registry of builders.

A builder takes a node's inputs as `Tensor`s and its attributes as keywords. It raises `Unsupported`
for what Core ML cannot do, and `Dynamic` for what it could do if it knew a call's shapes.
"""

import onnx_ir as ir

from ortcore.plugin import KernelRegistry, Unsupported

MICROSOFT = "com.microsoft"

_T = ir.DataType
FLOATS = frozenset({_T.FLOAT, _T.FLOAT16})
INTEGERS = frozenset(
    {_T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64}
)
NUMBERS = FLOATS | INTEGERS
TENSORS = NUMBERS | {_T.BOOL}

BUILDERS = KernelRegistry({"": 29, MICROSOFT: 1})
builder = BUILDERS.register


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)
