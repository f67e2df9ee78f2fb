"""Layer normalization as ONNX Runtime fuses it, with a residual or with embeddings."""

import onnx_ir as ir

from ortcore_training.gradients.definitions.fused import with_bias
from ortcore_training.gradients.rules.normalization import trailing_axes
from ortcore_training.gradients.table import MICROSOFT, Tensors, definition
from ortcore_training.gradients.tensor import Tensor, arange

_EPSILON = 1e-12


@definition("SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    wide = x.widened()
    inverse = 1 / (wide.op("Pow", 2).mean(trailing_axes(x, axis)) + epsilon).op("Sqrt")
    y = wide * inverse * scale.cast_like(wide)
    return y.cast_like(scale), inverse.cast(ir.DataType(stash_type))


@definition("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> Tensors:
    total = with_bias(x + skip, bias)
    return *x.graph.ops("LayerNormalization", 3, total, gamma, beta, epsilon=epsilon), total


@definition("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> Tensors:
    total = with_bias(x + skip, bias)
    y, inverse = rms_normalization(total, gamma, epsilon=epsilon)
    return y, inverse.zeros_like(), inverse, total


@definition("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> Tensors:
    """The result, each row's number of unmasked tokens, and the sum of the embeddings."""
    places = position_ids or arange(ids.graph, ids.size(1))
    total = words.op("Gather", ids) + positions.op("Gather", places)
    if segments is not None and segment_ids is not None:
        total = total + segments.op("Gather", segment_ids)
    counted = (mask or ids.zeros_like()).equals(1).cast(ir.DataType.INT32)
    y = total.op("LayerNormalization", gamma, beta, epsilon=epsilon)
    return y, counted.sum([1], keepdims=False), total
