"""Scaled dot-product attention as one kernel."""

import math
from typing import Any

from ortcore.plugin import AttentionSettings, Tensor, View
from ortcore_cuda.kernels import FLOAT32, HALVES, WARP, source
from ortcore_cuda.planning.trace import Trace

WARPS, ROWS_PER_WARP = 4, 4
# The tiles of a larger head would not fit in 48 KB of shared memory.
_MAX_HEAD_SIZE = 128
# Above this many multiplications, cuBLASLt's tensor cores should repay the extra launches.
_TENSOR_CORE_WORK = 2**26


def fused_attention(
    trace: Trace,
    q: Tensor,
    k_transposed: Tensor,
    v: Tensor,
    mask: Tensor | None,
    settings: AttentionSettings,
) -> View | None:
    """What attention.cu computes, or None if the kernel does not take these operands."""
    (queries, head_size), (keys, value_size) = q.shape[-2:], v.shape[-2:]
    scores = (*q.shape[:-1], keys)
    if q.dtype not in (FLOAT32, *HALVES):
        return None
    has_tensor_cores = q.dtype in HALVES or trace.gpu.options.use_tf32
    if max(head_size, value_size) > _MAX_HEAD_SIZE or (
        has_tensor_cores and math.prod(scores) * head_size > _TENSOR_CORE_WORK
    ):
        return None

    batch, heads = (1, *q.shape[:-2])[-2:]
    # Heads are stored side by side, so that the usual Transpose and Reshape after this are free.
    out = trace.empty((batch, queries, heads, value_size), q.dtype).transpose((0, 2, 1, 3))
    views: dict[str, Any] = {
        "out": out,
        "q": trace.view(q),
        "k": trace.view(k_transposed).swap_last_axes(),
        "v": trace.view(v),
        "mask": None if mask is None else trace.view(mask).broadcast_to(scores),
    }
    strides: dict[str, Any] = {
        f"{name}_strides": (0, *x.strides)[-4:] if x else () for name, x in views.items()
    }
    padded_size = -(-max(head_size, value_size) // WARP) * WARP
    blocks = batch * heads * -(-queries // (WARPS * ROWS_PER_WARP))
    trace.launch(
        source("attention", T=q.dtype, HEAD=padded_size, WARPS=WARPS, ROWS=ROWS_PER_WARP),
        blocks,
        WARPS * WARP,
        blocks=blocks,
        heads=heads,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        **settings._asdict(),
        **views,
        **strides,
    )
    return out.reshape((*q.shape[:-1], value_size))
