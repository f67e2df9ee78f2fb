"""EmbedLayerNormalization: BERT's embeddings, summed and normalized."""

from collections.abc import Sequence

import onnx_ir as ir

from ortcore.plugin import is_read
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.language import I32, Value
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, MICROSOFT, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.gathering import counting, gather
from ortcore_native.operators.normalization import SKIP_EPSILON, normalized_sum
from ortcore_native.operators.qlinear import as_reals
from ortcore_native.operators.quantization import BYTES
from ortcore_native.operators.reductions import reduced


def _natural(index: Value) -> Checked:
    return Checked(index, index < 0)


def _is_one(mask: Value) -> Value:
    return (mask == 1).to(I32)


def _lengths(p: Program, ids: Tensor, mask: Tensor | None) -> Tensor:
    """Each sequence's count of unmasked tokens."""
    if mask is None:
        return p.view(Constant.of(0, I32)).broadcast_to(ids.shape[:1])
    if mask.rank != 2:
        raise ValueError("its mask is not a matrix")
    for size, wanted in zip(mask.shape, ids.shape):
        p.same(size, wanted, "its mask does not fit its ids")
    return p.reshape(reduced(p, p.map(_is_one, mask, dtype=I32), [1]), ids.shape[:1])


def _embedded(
    p: Program,
    ids: Tensor,
    position_ids: Tensor | None,
    segment_ids: Tensor | None,
    tables: Sequence[Tensor | None],
) -> list[Tensor]:
    if ids.rank != 2:
        raise ValueError("its ids are not a matrix")
    indices = ids, position_ids or counting(p, ids.shape[1]), segment_ids
    return [
        gather(p, table, p.map(_natural, rows, fault="an id is negative"))
        for rows, table in zip(indices, tables)
        if rows is not None and table is not None
    ]


@lowers("EmbedLayerNormalization", domain=MICROSOFT, types={2: FLOATS})
def embed_layer_normalization(
    p: Program,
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
    node: ir.Node,
    epsilon: float = SKIP_EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor | None, ...]:
    """The result, the sequences' lengths, and the sum of the embeddings."""
    terms = _embedded(p, ids, position_ids, segment_ids, (words, positions, segments))
    _, wants_lengths, wants_sum, *_ = *map(is_read, node.outputs), False, False
    found = normalized_sum(p, terms, gamma, beta, epsilon, [True, False, False, wants_sum])
    return found.result, _lengths(p, ids, mask) if wants_lengths else None, found.input


@lowers("QEmbedLayerNormalization", domain=MICROSOFT, types={2: BYTES, 5: BYTES, 6: BYTES})
def quantized_embed_layer_normalization(
    p: Program,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *parameters: Tensor,
    epsilon: float = SKIP_EPSILON,
) -> tuple[Tensor | None, ...]:
    """`parameters` are the five quantized inputs' scales, then their zero points."""
    scales, zeros = parameters[:5], parameters[5:]
    rows = _embedded(p, ids, None, segment_ids, (words, positions, segments))
    terms = [as_reals(p, *given) for given in zip(rows, scales, zeros)]
    gamma, beta = (as_reals(p, *given) for given in zip((gamma, beta), scales[3:], zeros[3:]))
    found = normalized_sum(p, terms, gamma, beta, epsilon, [True, False, False, False])
    return found.result, _lengths(p, ids, mask)
