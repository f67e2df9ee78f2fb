"""Pooling."""

from ortcore.plugin import View, Window
from ortcore_cuda.kernels import Ints, source
from ortcore_cuda.operators.convolution import MAX_AXES, check_rank, window_arguments
from ortcore_cuda.planning.trace import Trace


def pool(trace: Trace, x: View, window: Window, *, is_average: bool, counted: Ints | None) -> View:
    check_rank(window)
    last, after = x.is_channels_last and not x.is_packed, counted or window.after
    out = trace.empty((*x.shape[:2], *window.output), x.dtype, channels_last=last)
    trace.for_each(
        source("pool", T=x.dtype, AVERAGE=is_average),
        out=out,
        items=out.size,
        channels=x.shape[1],
        channels_last=last,
        counts_padding=counted is not None,
        after=(*[0] * (MAX_AXES - len(after)), *after),
        **window_arguments(x, window),
    )
    return out
