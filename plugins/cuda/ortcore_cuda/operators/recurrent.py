"""RNN, GRU and LSTM: one matrix multiplication of every step's input, then one launch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcore.plugin import (
    RECURRENT_ACTIVATIONS,
    Declined,
    RecurrentLayer,
    Tensor,
    View,
    check_shape,
    wide,
)
from ortcore_cuda.kernels import WARP, source
from ortcore_cuda.operators.table import FLOATS, register
from ortcore_cuda.planning.trace import Trace, pack_width

_THREADS = 512
# The sequences that a warp multiplies by the weights that it has read.
_TILE = 4
_NAMES = list(RECURRENT_ACTIVATIONS)


def _activation_arguments(layer: RecurrentLayer) -> dict[str, Any]:
    """Each direction has three places."""
    own = layer.activations_by_direction()
    named = [activation for given in own for activation in (given * 3)[:3]]
    return {
        "activations": [_NAMES.index(name) for name, _ in named],
        "alphas": [(*parameters, 0)[0] for _, parameters in named],
        "betas": [(*parameters, 0, 0)[1] for _, parameters in named],
        "clip": layer.clip or np.inf,
    }


def _projected(trace: Trace, x: View, w: View, bias: View | None) -> View:
    """X W' with W's bias, for both directions at once."""
    rows, columns = x.shape[0] * x.shape[1], w.shape[0] * w.shape[1]
    out = trace.empty((*x.shape[:2], columns), x.dtype)
    row = bias and trace.reshaped(bias[:, : w.shape[1]], columns)
    left, right = x.reshape(1, rows, x.shape[2]), w.reshape(1, columns, w.shape[2])
    if trace.multiply_matrices(out, left, right.swap_last_axes(), 1.0, row) or row is None:
        return out
    return trace.packed(trace.apply("{0} + {1}", out, row))


def _run(
    trace: Trace,
    layer: RecurrentLayer,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Mapping[str, Tensor | None],
    *,
    peepholes: Tensor | None = None,
    is_coupled: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    """The hidden state after every step, then each part of the last state."""
    steps, batch, hidden = layer.checked_sizes(*operands, lengths, initial)
    dtype, directions = operands[0].dtype, layer.directions
    if peepholes is not None:
        check_shape("P", peepholes, directions, 3 * hidden)
    if not steps * batch * hidden:
        raise Declined("the kernel needs a step, a sequence and a hidden unit")
    work = wide(dtype)

    def widened(x: Tensor | None, order: tuple[int, ...] = ()) -> Any:
        x = trace.view(x).transpose(order) if x is not None and order else x
        return None if x is None else trace.packed(trace.converted(x, work), alignment=16)

    # The kernel's states have the direction first, whatever the layout.
    state_order = *layer.in_order(0, 1), 2
    x, w, r, bias = map(widened, operands)
    first_h, first_c, *_ = *(widened(given, state_order) for given in initial.values()), None
    projected = _projected(trace, x, w, bias)
    state = directions, batch, hidden
    last_h, last_c, reset_h = (trace.empty(state, work) for _ in range(3))
    y = trace.empty((batch, steps, directions, hidden) if layer.layout else (steps, *state), work)
    tile = 1 if batch == 1 else _TILE
    kernel = source(
        "recur",
        T=work,
        GATES=layer.gates,
        LINEAR_BEFORE_RESET=linear_before_reset != 0,
        TILE=tile,
        WIDTH=pack_width(hidden, r),
    )
    warps = -(-batch // tile) * directions * hidden
    trace.launch(
        kernel,
        # Every block must be running at once, which one for each processor always can.
        min(-(-warps * WARP // _THREADS), trace.gpu.card.processors),
        _THREADS,
        is_cooperative=True,
        y=y,
        last_h=last_h,
        last_c=last_c,
        shared_h=trace.empty((2, *state), work),
        reset_h=reset_h,
        arrivals=trace.copy(np.zeros((), np.uint32)),
        projected=projected,
        r=r,
        r_bias=bias and bias[:, r.shape[1] :],
        peepholes=widened(peepholes),
        initial_h=first_h,
        initial_c=first_c,
        lengths=None if lengths is None else trace.packed(lengths),
        fault=0 if lengths is None else trace.fault(),
        projected_strides=layer.in_order(*projected.strides[:2]),
        y_strides=(y.transpose((1, 2, 0, 3)) if layer.layout else y).strides[:3],
        bias_pitch=2 * r.shape[1],
        steps=steps,
        directions=directions,
        batch=batch,
        hidden=hidden,
        is_reversed=layer.direction == "reverse",
        is_coupled=is_coupled,
        **_activation_arguments(layer),
    )
    results = y, last_h.transpose(state_order), last_c.transpose(state_order)
    return tuple(trace.converted(result, dtype) for result in results[: 1 + len(initial)])


@register("RNN", since=7, types=FLOATS)
def rnn(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = RecurrentLayer(1, **attributes)
    return _run(trace, layer, (x, w, r, bias), lengths, {"initial_h": initial_h})


@register("GRU", since=7, types=FLOATS)
def gru(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer, initial = RecurrentLayer(3, **attributes), {"initial_h": initial_h}
    operands = x, w, r, bias
    return _run(trace, layer, operands, lengths, initial, linear_before_reset=linear_before_reset)


@register("LSTM", since=7, types=FLOATS)
def lstm(
    trace: Trace,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer, initial = (
        RecurrentLayer(4, **attributes),
        {"initial_h": initial_h, "initial_c": initial_c},
    )
    operands = x, w, r, bias
    return _run(trace, layer, operands, lengths, initial, peepholes=p, is_coupled=input_forget)
