"""RNN, GRU and LSTM. One matrix multiplication projects every step's input, before the loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore.plugin import Array, RecurrentLayer
from ortcore_native import functions
from ortcore_native.kernels import packing
from ortcore_native.kernels import recurrent as kernels
from ortcore_native.kernels.matmul import TASK_COLUMNS, Tile, rows_by_panel
from ortcore_native.kernels.recurrent import (
    GATE_ALIGNMENT,
    STATE_VECTORS,
    TASK_SEQUENCES,
    Activation,
)
from ortcore_native.language import Value, computed_in, where
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Tensor, View
from ortcore_native.operators import activations, matmul
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.runtime.layout import Header

# So many weights outgrow a core's cache, and take long enough for threads to share a step.
_MANY_WEIGHTS = 2**17


def _affine(x: Value, *, alpha: float, beta: float) -> Value:
    return alpha * x + beta


def _scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return alpha * functions.tanh(beta * x)


def _thresholded_relu(x: Value, *, alpha: float) -> Value:
    """Unlike the operator, it keeps the threshold itself."""
    return where(x >= alpha, x, 0)


_ACTIVATIONS: Mapping[str, Callable[..., Value]] = {
    "Relu": activations.relu,
    "Tanh": functions.tanh,
    "Sigmoid": functions.sigmoid,
    "Affine": _affine,
    "LeakyRelu": activations.leaky_relu,
    "ThresholdedRelu": _thresholded_relu,
    "ScaledTanh": _scaled_tanh,
    "HardSigmoid": activations.hard_sigmoid,
    "Elu": activations.elu,
    "Softsign": activations.softsign,
    "Softplus": activations.softplus,
}


def padded(count: Any, multiple: int) -> Any:
    return sizes.ceil_div(count, multiple) * multiple


def _shaped(p: Program, name: str, x: Tensor | None, *shape: Dim) -> None:
    if x is None:
        return
    reason = f"the shape of {name} does not fit the layer"
    p.same(x.rank, len(shape), reason)
    for size, wanted in zip(x.shape, shape):
        p.same(size, wanted, reason)


def side_by_side(r: Array, gates: int) -> Array:
    """The directions' weights as one matrix, with each gate and each direction padded."""
    directions, hidden, inner = len(r), r.shape[1] // gates, r.shape[2]
    width = padded(hidden, GATE_ALIGNMENT)
    columns = padded(gates * width, TASK_COLUMNS)
    matrix = np.zeros((directions, columns, inner), r.dtype)
    for gate in range(gates):
        matrix[:, gate * width :][:, :hidden] = r[:, gate * hidden :][:, :hidden]
    return matrix.reshape(directions * columns, inner).T


@dataclass(frozen=True, kw_only=True)
class Layer(RecurrentLayer):
    cell: Callable[..., None]

    def lower(
        self,
        p: Program,
        x: Tensor,
        weights: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
    ) -> tuple[Tensor, ...]:
        """The hidden state after every step, then each part of the last state."""
        w, r, bias, peepholes = weights
        of_one_type(x, *filter(None, (*weights, *initial)))
        steps, batch, hidden = self._checked_sizes(p, x, *weights)
        _shaped(p, "sequence_lens", lengths, batch)
        state_shape = *self.in_order(self.directions, batch), hidden
        for state in initial:
            _shaped(p, "an initial state", state, *state_shape)

        projected = p.packed(self._projected(p, x, w))
        width = padded(hidden, GATE_ALIGNMENT)
        columns = padded(self.gates * width, TASK_COLUMNS)
        blocks = self._blocks(p, batch, columns * hidden)
        team = self._team(p, blocks, columns * hidden)
        sequence_bytes = (columns + STATE_VECTORS * width) * projected.dtype.itemsize + 8
        last = [p.new(state_shape, x.dtype) for _ in initial]
        if self.layout:
            y = p.new((batch, steps, self.directions, hidden), x.dtype)
        else:
            y = p.new((steps, self.directions, batch, hidden), x.dtype)
        by_time = y.transposed((1, 2, 0, 3)) if self.layout else y
        p.launch(
            kernels.recur,
            [steps, batch, hidden, blocks],
            int(self.direction == "reverse"),
            [projected, *self.in_order(*projected.strides[:2])],
            *self._recurrence(p, r, columns),
            [p.header(Header.DISPATCH), p.header(Header.POOL), team],
            [*(given and p.packed(given) for given in (bias, peepholes, lengths)), self.clip],
            [state and p.packed(state) for state in initial],
            last,
            self.in_order(*last[0].strides[:2]),
            [y, *by_time.strides[:3]],
            tasks=self.directions * blocks,
            work=projected.size * (hidden + 32),
            scratch=sizes.ceil_div(batch, sizes.maximum(blocks, 1)) * sequence_bytes,
            fault="a sequence's length is out of range",
            cell=self.cell,
            gates=self.gates,
            activations=self._activations(),
        )
        return y, *last

    def _checked_sizes(
        self,
        p: Program,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None,
        peepholes: Tensor | None,
    ) -> tuple[Dim, Dim, Dim]:
        """The steps, the sequences and the hidden units."""
        if (x.rank, r.rank) != (3, 3):
            raise ValueError("X and R must have three axes")
        hidden = r.shape[2] if self.hidden_size is None else self.hidden_size
        p.require(sizes.less(0, hidden), "it has no hidden units")
        rows = self.gates * hidden
        _shaped(p, "R", r, self.directions, rows, hidden)
        _shaped(p, "W", w, self.directions, rows, x.shape[2])
        _shaped(p, "B", bias, self.directions, 2 * rows)
        _shaped(p, "P", peepholes, self.directions, 3 * hidden)
        return *self.in_order(*x.shape[:2]), hidden

    def _projected(self, p: Program, x: Tensor, w: Tensor) -> Tensor:
        matrix = p.reshape(w, (w.shape[0] * w.shape[1], w.shape[2]))
        if matrix.constant is not None:
            return matmul.by_weights(p, x, matrix.constant, transposed=True)
        rows = p.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
        result = matmul.batched(p, rows, p.view(matrix).transposed((1, 0)))
        return p.reshape(result, (*x.shape[:2], matrix.shape[0]))

    def _blocks(self, p: Program, batch: Dim, weights: Dim) -> Dim:
        """How many tasks share the batch."""
        threads, is_large = p.header(Header.THREADS), sizes.less(_MANY_WEIGHTS, weights)
        # Each task reads all the weights at each step, which few sequences cannot repay.
        most = sizes.maximum(batch // sizes.select(is_large, 8, 2), 1)
        across = sizes.ceil_div(threads, self.directions)
        return sizes.minimum(sizes.ceil_div(batch, TASK_SEQUENCES * across) * across, most)

    def _team(self, p: Program, blocks: Dim, weights: Dim) -> Dim:
        """How many threads share each of a task's steps."""
        is_shared = sizes.less(_MANY_WEIGHTS, weights) * sizes.equal(self.directions * blocks, 1)
        return sizes.select(is_shared, p.header(Header.THREADS), 1)

    def _recurrence(self, p: Program, r: Tensor, columns: Dim) -> tuple[View, Call | None, Call]:
        """`kernels.recur`'s weights, and its routines that encode and multiply the states."""
        packed, width = self._packed(p, r, columns), padded(r.shape[2], GATE_ALIGNMENT)
        types = {"dtype": computed_in(r.dtype), "stored": packed.dtype}
        multiply = Call(rows_by_panel, [STATE_VECTORS * width], dict(types))
        return packed, None, Call(kernels.recall_columns, [multiply], dict(types))

    def _packed(self, p: Program, r: Tensor, columns: Dim) -> View:
        dtype, hidden = computed_in(r.dtype), r.shape[2]
        if (array := r.constant) is None:
            packed = p.new((self.directions, columns, hidden), dtype)
            tasks = self.directions * columns // TASK_COLUMNS
            arguments = p.packed(r), packed, self.gates, hidden
            p.launch(kernels.pack_weights, *arguments, tasks=tasks, work=16 * packed.size)
            return packed
        tile, stored = Tile.of(p.target, dtype), packing.narrowest(np.concatenate(array))

        def make() -> Array:
            return packing.panels(side_by_side(array, self.gates), tile, stored)

        return p.weights([array], "recurrent", stored, make)

    def _activations(self) -> tuple[tuple[Activation, ...], ...]:
        """Each direction's, if they differ."""

        def bound(name: str, parameters: Sequence[float]) -> Activation:
            return Activation(_ACTIVATIONS[name], tuple(zip(("alpha", "beta"), parameters)))

        found = (tuple(bound(*named) for named in own) for own in self.activations_by_direction())
        return tuple(dict.fromkeys(found))


@lowers("RNN", since=7, types=FLOATS)
def rnn(
    p: Program,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(1, cell=kernels.rnn, **attributes)
    return layer.lower(p, x, (w, r, bias, None), lengths, [initial_h])


@lowers("GRU", since=7, types=FLOATS)
def gru(
    p: Program,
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
    cell = kernels.gru_linear_before_reset if linear_before_reset else kernels.gru
    layer = Layer(3, cell=cell, **attributes)
    return layer.lower(p, x, (w, r, bias, None), lengths, [initial_h])


@lowers("LSTM", since=7, types=FLOATS)
def lstm(
    p: Program,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    cell = kernels.coupled_lstm if input_forget else kernels.lstm
    layer = Layer(4, cell=cell, **attributes)
    return layer.lower(p, x, (w, r, bias, peepholes), lengths, [initial_h, initial_c])
