"""The table of operators that are planned. Each takes the trace, then the node's inputs."""

import onnx_ir as ir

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
