"""BiasGelu and FastGelu, with a kernel that adds float16 in pairs."""

import onnx_ir as ir

from ortcore.plugin import Declined, Tensor
from ortcore_cuda.kernels import source
from ortcore_cuda.operators.table import FLOATS, MICROSOFT, register
from ortcore_cuda.planning.trace import Trace, pack_width


@register("BiasGelu", "FastGelu", domain=MICROSOFT, types=FLOATS)
def biased_gelu(trace: Trace, x: Tensor, bias: Tensor | None = None, *, node: ir.Node) -> Tensor:
    is_tanh = node.op_type == "FastGelu"
    if bias is None:
        return trace.apply("gelu_tanh({0})" if is_tanh else "gelu_erf({0})", x)
    if bias.dtype != x.dtype or bias.ndim != 1 or bias.shape != x.shape[-1:]:
        raise Declined(f"a {bias.dtype} bias of shape {bias.shape} does not fit the input's rows")
    x, bias, out = trace.packed(x), trace.packed(bias), trace.empty(x.shape, x.dtype)
    width = pack_width(bias.size, x, bias)
    kernel = source("bias_gelu", T=x.dtype, WIDTH=width, TANH=is_tanh)
    trace.for_each(
        kernel, out=out, x=x, bias=bias, items=x.size // width, row_items=bias.size // width
    )
    return out
