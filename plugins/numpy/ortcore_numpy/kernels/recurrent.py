"""RNN, GRU and LSTM. One matrix multiplication projects every step's input, before the loop."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ortcore.plugin import (
    Array,
    RecurrentLayer,
    check_in_range,
    check_shape,
)
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.matmul import matmul
from ortcore_numpy.table import register

Activation: TypeAlias = Callable[[Array], Array]
State: TypeAlias = tuple[Array, ...]

# Each takes the array module, the input, and then alpha and beta if it has them.
_ACTIVATIONS: Mapping[str, Callable[..., Array]] = {
    "Relu": lambda xp, x: xp.maximum(x, 0),
    "Tanh": lambda xp, x: xp.tanh(x),
    "Sigmoid": lambda xp, x: 1 / (1 + xp.exp(-x)),
    "Affine": lambda xp, x, a, b: a * x + b,
    "LeakyRelu": lambda xp, x, a: xp.where(x >= 0, x, a * x),
    "ThresholdedRelu": lambda xp, x, a: xp.where(x >= a, x, 0),
    "ScaledTanh": lambda xp, x, a, b: a * xp.tanh(b * x),
    "HardSigmoid": lambda xp, x, a, b: xp.clip(a * x + b, 0, 1),
    "Elu": lambda xp, x, a: xp.where(x >= 0, x, a * xp.expm1(x)),
    "Softsign": lambda xp, x: x / (1 + abs(x)),
    "Softplus": lambda xp, x: xp.logaddexp(x, 0),
}


class Cell(NamedTuple):
    """What one direction's steps share."""

    direction: int
    # Transposed, so that a row of state multiplies it from the left.
    r: Array
    r_bias: Array
    activations: Sequence[Activation]
    clipped: Activation


# From the cell, one step's projected input and the state, to the next state.
Step: TypeAlias = Callable[..., State]


class Layer(RecurrentLayer):
    def run(
        self,
        step: Step,
        x: Array,
        weights: tuple[Array, Array, Array | None],
        lengths: Array | None,
        initial: Mapping[str, Array | None],
    ) -> tuple[Array, ...]:
        """The hidden state after every step, then each part of the last state."""
        xp = namespace(x)
        _, batch, hidden = self.checked_sizes(x, *weights, lengths, initial)
        inputs = widened(x.swapaxes(0, 1) if self.layout else x)
        w, r, b = weights
        b = xp.zeros((self.directions, 2 * self.gates * hidden), inputs.dtype) if b is None else b
        w, r, bias = widened(w), widened(r), widened(b).reshape(self.directions, 2, r.shape[1])
        shape = self.directions, batch, hidden
        states = [self._initial(given, shape, inputs) for given in initial.values()]
        if lengths is not None:
            check_in_range("sequence_lens", lengths, len(inputs) + 1)
        y = xp.empty((len(inputs), *shape), inputs.dtype)
        for d, activations in enumerate(self._functions(xp)):
            cell = Cell(d, r[d].T, bias[d, 1], activations, self._clipped)
            projected = matmul(inputs, w[d].T) + bias[d, 0]
            times = range(len(inputs))[:: -1 if d or self.direction == "reverse" else 1]
            state = tuple(part[d] for part in states)
            state = _scan(functools.partial(step, cell), projected, state, times, lengths, y[:, d])
            for part, last in zip(states, state):
                part[d] = last
        if self.layout:
            y, states = y.transpose(2, 0, 1, 3), [part.swapaxes(0, 1) for part in states]
        return tuple(result.astype(x.dtype, copy=False) for result in (y, *states))

    def _initial(self, given: Array | None, shape: tuple[int, ...], x: Array) -> Array:
        if given is None:
            return namespace(x).zeros(shape, x.dtype)
        return (given.swapaxes(0, 1) if self.layout else given).astype(x.dtype)

    def _functions(self, xp: Any) -> list[list[Activation]]:
        def bound(name: str, parameters: Sequence[float]) -> Activation:
            return lambda x: _ACTIVATIONS[name](xp, x, *parameters)

        return [[bound(*named) for named in own] for own in self.activations_by_direction()]

    def _clipped(self, x: Array) -> Array:
        return x if self.clip is None else x.clip(-self.clip, self.clip)


def _scan(
    step: Step, projected: Array, state: State, times: range, lengths: Array | None, y: Array
) -> State:
    """Fill `y` and give the last state. Past its length a sequence rests, and gives zeros."""
    xp = namespace(projected)
    shortest = int(lengths.min()) if lengths is not None and lengths.size else len(times)
    for t in times:
        new = step(projected[t], *state)
        if lengths is None or t < shortest:
            state, y[t] = new, new[0]
        else:
            active = (t < lengths)[:, None]
            state = tuple(xp.where(active, now, before) for now, before in zip(new, state))
            y[t] = xp.where(active, new[0], 0)
    if lengths is not None and not shortest:
        # The standard is silent on the last state of an empty sequence; this is ONNX Runtime's.
        state = tuple(xp.where(lengths[:, None] > 0, part, 0) for part in state)
    return state


@register("RNN", since=7)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    def step(cell: Cell, xt: Array, h: Array) -> State:
        (f,) = cell.activations
        return (f(cell.clipped(xt + h @ cell.r + cell.r_bias)),)

    layer = Layer(1, **attributes)
    return layer.run(step, x, (w, r, b), lengths, {"initial_h": initial_h})


@register("GRU", since=7)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def step(cell: Cell, xt: Array, h: Array) -> State:
        (f, g), n = cell.activations, h.shape[1]
        gates = f(cell.clipped(xt[:, : 2 * n] + h @ cell.r[:, : 2 * n] + cell.r_bias[: 2 * n]))
        update, reset = gates[:, :n], gates[:, n:]
        rh, bias = cell.r[:, 2 * n :], cell.r_bias[2 * n :]
        recalled = reset * (h @ rh + bias) if linear_before_reset else (reset * h) @ rh + bias
        return ((1 - update) * g(cell.clipped(xt[:, 2 * n :] + recalled)) + update * h,)

    layer = Layer(3, **attributes)
    return layer.run(step, x, (w, r, b), lengths, {"initial_h": initial_h})


@register("LSTM", since=7)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    *,
    input_forget: int = 0,
    fed_back: Activation = lambda h: h,
    **attributes: Any,
) -> tuple[Array, ...]:
    """`fed_back` is no attribute: it lets a quantized LSTM round the state that R multiplies."""
    layer = Layer(4, **attributes)
    peepholes = None
    if p is not None and r.ndim == 3:
        check_shape("P", p, layer.directions, 3 * r.shape[2])
        peepholes = widened(p).reshape(layer.directions, 3, r.shape[2])

    def step(cell: Cell, xt: Array, h: Array, c: Array) -> State:
        f, g, squash = cell.activations
        sums = (xt + fed_back(h) @ cell.r + cell.r_bias).reshape(len(h), 4, h.shape[1])

        def gate(k: int, memory: Array) -> Array:
            total = sums[:, k]
            if peepholes is not None:
                total = total + peepholes[cell.direction, k] * memory
            return f(cell.clipped(total))

        # The gates are stored in the order input, output, forget, cell.
        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = keep * c + admit * g(cell.clipped(sums[:, 3]))
        return gate(1, c) * squash(c), c

    initial = {"initial_h": initial_h, "initial_c": initial_c}
    return layer.run(step, x, (w, r, b), lengths, initial)
