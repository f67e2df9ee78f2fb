"""The windows of signal processing that are sums of cosines. They are computed in float64."""

import math

import onnx_ir as ir

from ortcore_native import functions
from ortcore_native.language import F64, I64, Value
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import SIGNED, lowers
from ortcore_native.lowering.tensors import Known, Tensor
from ortcore_native.operators.casts import cast, named_type
from ortcore_native.operators.generators import counted, whole_number

_TERMS = {"HannWindow": (0.5, -0.5), "BlackmanWindow": (0.42, -0.5, 0.08)}


def _cosine_sum(place: Value, period: Value, *, terms: tuple[float, ...]) -> Value:
    angle = 2 * math.pi * place.to(F64) / period.to(F64)
    waves = (term * functions.cos(n * angle) for n, term in enumerate(terms[1:], 1))
    return sum(waves, angle.like(terms[0]))


@lowers(*_TERMS, "HammingWindow", types=SIGNED)
def window(
    p: Program,
    size: Tensor,
    *,
    output_datatype: int,
    periodic: int,
    # Hamming's, in the versions that have no attributes for them.
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    node: ir.Node,
) -> Tensor:
    count = p.natural(whole_number(p, size), "its size is negative")
    period = Known.of(count if periodic else count - 1, I64)
    terms = _TERMS.get(node.op_type, (alpha, -beta))
    wide = p.map(_cosine_sum, counted(p, 0, count), period, dtype=F64, terms=terms)
    return cast(p, wide, named_type(output_datatype))
