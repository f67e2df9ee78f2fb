"""DynamicQuantizeLSTM. Its input is quantized once, and its hidden state at every step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels import integer_recurrent, recurrent
from ortcore_native.language import F32
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call
from ortcore_native.lowering.table import FLOAT32, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.integer_matmul import by_packed
from ortcore_native.operators.integer_products import constant_weights
from ortcore_native.operators.quantization import BYTES, dynamic_quantize_linear, rescaled
from ortcore_native.operators.recurrent import Layer, side_by_side

_GATES = 4


class _Matrices(NamedTuple):
    """Codes of [directions, inner, columns], with a scale and a zero point for each column."""

    codes: Array
    scales: Array
    zeros: Array

    @classmethod
    def of(cls, *operands: Tensor) -> "_Matrices":
        arrays = [x.constant for x in operands if x.constant is not None]
        if len(arrays) != len(operands) or not all(array.size for array in arrays):
            raise Unsupported("its weights, scales or zero points are empty, or are not constants")
        codes, *parameters = arrays
        if codes.ndim != 3:
            raise ValueError("its weights must have three axes")
        shape = len(codes), codes.shape[2]
        return cls(codes, *(np.broadcast_to(x.reshape(len(codes), -1), shape) for x in parameters))

    @property
    def as_floats(self) -> Tensor:
        """What LSTM would take in their place."""
        directions, inner, columns = self.codes.shape
        return Tensor(F32, (directions, columns, inner))


@dataclass(frozen=True, kw_only=True)
class _QuantizedLayer(Layer):
    w: _Matrices
    r: _Matrices

    def _projected(self, p: Program, x: Tensor, w: Tensor) -> Tensor:
        codes, scales, zeros = self.w
        weights = constant_weights(
            p,
            [codes],
            "inputs",
            lambda: np.hstack(list(codes)),
            zeros,
            rows=x.shape[0] * x.shape[1],
        )
        left, scale, zero_point = dynamic_quantize_linear(p, x)
        sums = by_packed(p, left, weights, zero_point)
        return rescaled(p, sums, scale, Constant.of(scales.ravel()))

    def _blocks(self, p: Program, batch: Dim, weights: Dim) -> Dim:
        """The whole batch shares each step's scale."""
        return sizes.minimum(batch, 1)

    def _recurrence(self, p: Program, r: Tensor, columns: Dim) -> tuple[View, Call | None, Call]:
        codes, hidden = self.r.codes, r.shape[2]
        scales, zeros = (side_by_side(x[..., None], _GATES)[0] for x in self.r[1:])
        weights = constant_weights(
            p, [codes], "states", lambda: side_by_side(codes.swapaxes(1, 2), _GATES), zeros, rows=1
        )
        arguments = [
            [weights.depth, columns],
            [weights.panels, weights.rest, weights.zeros],
            p.view(weights.totals),
            p.view(Constant.of(scales)),
            weights.multiplier(p),
        ]
        left = weights.left_type(p)
        encode = Call(integer_recurrent.encode, [hidden], {"left": left})
        recall = Call(integer_recurrent.recall_columns, arguments, {"left": left})
        return weights.panels, encode, recall


@lowers("DynamicQuantizeLSTM", domain=MICROSOFT, types={0: FLOAT32, 1: BYTES, 2: BYTES})
def dynamic_quantize_lstm(
    p: Program,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    *parameters: Tensor,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """The `parameters` are the scale and the zero point of `w`, and then those of `r`."""
    inputs, states = _Matrices.of(w, *parameters[:2]), _Matrices.of(r, *parameters[2:])
    cell = recurrent.coupled_lstm if input_forget else recurrent.lstm
    layer = _QuantizedLayer(_GATES, cell=cell, w=inputs, r=states, **attributes)
    weights = inputs.as_floats, states.as_floats, bias, peepholes
    return layer.lower(p, x, weights, lengths, [initial_h, initial_c])
