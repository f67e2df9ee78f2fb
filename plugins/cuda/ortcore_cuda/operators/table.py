"""CUDA's own operators. Each replaces the kit's kernels for its operator, if there are any."""

import onnx_ir as ir

from ortcore.plugin import KernelRegistry, traced_kernels

MICROSOFT = "com.microsoft"

FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)

own_kernels = KernelRegistry(traced_kernels.newest)
register = own_kernels.register
