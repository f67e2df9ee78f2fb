"""Gated activations, and Shrink."""

from ortcore.contract.errors import Declined
from ortcore.kit.tracing.composed.table import register
from ortcore.kit.tracing.expressions import Tensor, wide
from ortcore.kit.tracing.operators.elementwise import check_same_type, gelu, swish
from ortcore.kit.tracing.operators.table import FLOATS
from ortcore.kit.tracing.trace import Trace


@register("Shrink", types=FLOATS)
def shrink(trace: Trace, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    formula = "pick({0} < -{2}, {0} + {1}, pick({0} > {2}, {0} - {1}, W(0)))"
    return trace.apply(formula, x, bias, lambd)


def _gated(trace: Trace, gate: Tensor, activated: Tensor, value: Tensor) -> Tensor:
    check_same_type(gate, value)
    if gate.shape != value.shape:
        raise Declined(f"the gate has shape {gate.shape}, and the value {value.shape}")
    return trace.apply("{0} * {1}", value, activated)


@register("GeGLU", types=FLOATS)
def geglu(trace: Trace, gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    activated = gelu(trace, trace.converted(gate, wide(gate.dtype)), approximate=approximate)
    return _gated(trace, gate, activated, value)


@register("SwiGLU", types=FLOATS)
def swiglu(trace: Trace, gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    activated = swish(trace, trace.converted(gate, wide(gate.dtype)), alpha=alpha)
    return _gated(trace, gate, activated, value)
