"""The kit's composed operators with which decoders make their masks and positions.

A borrowed kernel in their place would cut a token's plan, and so its graph, in two.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Declined, View, composed_kernels
from ortcore_cuda.kernels import WARP, source
from ortcore_cuda.operators.table import own_kernels
from ortcore_cuda.planning.trace import Trace

_INT32 = np.dtype(np.int32)
_INTEGERS = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64

for _kernel in composed_kernels:
    if _kernel.op_type in ("Trilu", "Scatter", "ScatterElements", "ScatterND"):
        own_kernels.add(_kernel)
    elif _kernel.op_type in ("CumSum", "CumProd"):
        own_kernels.add(dataclasses.replace(_kernel, types={0: _INTEGERS}))


def scan(trace: Trace, out: View, x: View, combine: str, *, is_exclusive: bool) -> None:
    outer, length, inner = x.shape
    trace.launch(
        source("scan", T=x.dtype, Combine=combine, IDENTITY=combine == "Product"),
        outer * inner,
        WARP,
        out=out,
        x=x,
        out_strides=out.strides,
        x_strides=x.strides,
        lines=outer * inner,
        length=length,
        inner=inner,
        is_exclusive=is_exclusive,
    )


def last_updates(trace: Trace, places: View, count: int) -> View:
    if places.size > np.iinfo(_INT32).max:
        raise Declined("the kernel numbers its updates in 32 bits")
    last = trace.empty((count,), _INT32)
    trace.write(last, np.zeros((), _INT32))
    trace.for_each(source("last_updates", T=_INT32), last=last, places=places, items=places.size)
    return last
