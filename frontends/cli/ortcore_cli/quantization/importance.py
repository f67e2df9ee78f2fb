"""Guessing, without data, which of a matrix's inputs are large, so that their weights matter."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortcore.frontend import Array, input_at

Known = Callable[[ir.Value | None], Array | None]

# The position of each normalization's scale. Its shift, if it has one, comes next.
_NORMALIZATIONS = {
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), 1),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), 2),
}
_KEEP_FEATURES = {"Cast", "Flatten", "Identity", "Reshape", "Slice"}
# A feature with a small scale may be large before it is scaled, so none counts for less than this.
_FLOOR = 0.1


def importance(activations: ir.Value | None, features: int, known: Known) -> Array:
    """Each feature's relative mean square, going by the scale and shift of its normalization."""
    while activations and (maker := activations.producer()) and maker.op_type in _KEEP_FEATURES:
        activations = input_at(maker, 0)
    squares = np.zeros(features)
    for vector in map(known, _affine_operands(activations)):
        if vector is not None and vector.shape[-1:] == (features,) == (vector.size,):
            squares += np.square(vector.ravel().astype(np.float64))
    if not 0 < squares.mean() < np.inf:
        return np.ones(features, np.float32)
    return (squares / squares.mean() + _FLOOR).astype(np.float32)


def _affine_operands(value: ir.Value | None) -> list[ir.Value | None]:
    """Of a normalization, whether it is one node or is spelled out and ends in Mul and Add."""
    if value is None or (maker := value.producer()) is None or value.index():
        return []
    if position := _NORMALIZATIONS.get(maker.op_type):
        is_shifted = "Simplified" not in maker.op_type
        return [input_at(maker, position), input_at(maker, position + 1) if is_shifted else None]
    if maker.op_type == "Add":
        scaled = maker.inputs[0].producer() if maker.inputs[0] else None
        return [*scaled.inputs, maker.inputs[1]] if scaled and scaled.op_type == "Mul" else []
    return list(maker.inputs) if maker.op_type == "Mul" else []
