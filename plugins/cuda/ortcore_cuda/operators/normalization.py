"""Layer and RMS normalisation."""

from ortcore.plugin import RowNormalization
from ortcore_cuda.kernels import source
from ortcore_cuda.planning.trace import Trace, pack_width, threads_for_row


def normalize_rows(
    trace: Trace, tensors: RowNormalization, width: int, epsilon: float, *, centred: bool
) -> None:
    x, skip, bias, gamma, beta, out, total, mean, inverse = tensors
    rows, lanes = x.size // width, pack_width(width, x, skip, bias, gamma, beta)
    trace.launch(
        source("layer_norm", T=x.dtype, WIDTH=lanes, CENTRED=centred),
        rows,
        threads_for_row(width // lanes),
        (total, mean, inverse),
        out=out,
        sum=total,
        mean=mean,
        inverse_deviation=inverse,
        rows=rows,
        width=width,
        skip_rows=rows if skip is None else skip.size // width,
        epsilon=epsilon,
        x=x,
        skip=skip,
        bias=bias,
        gamma=gamma,
        beta=beta,
    )
