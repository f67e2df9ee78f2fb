"""ONNX Runtime's attention operators."""

import numpy as np

from tests.differential.contrib import (
    MICROSOFT,
    byte_type,
    codes,
    float_type,
    ints,
    ort_node,
    reals,
    scales_of,
    sizes,
)
from tests.differential.registry import generates


def _padding_mask(draw, batch, queries, keys, *, starts=True):
    """The first key is never masked: a row with none is all rounding error."""
    raw = ints(draw, 2, batch, queries, keys)
    raw[..., 0] = 1
    ends = ints(draw, keys + 1, batch, low=1)
    both = np.concatenate([ends, ints(draw, 9, batch) % ends]) if starts else ends
    return draw.choice([None, raw, raw[:, 0], ends, both])


def _attention_form(draw):
    return {
        "mask_filter_value": draw.maybe(-3.0, 0.2),
        "scale": draw.maybe(0.7, 0.3),
        "unidirectional": draw.flag(),
    }


@generates("Attention", "QAttention", domain=MICROSOFT)
def attention(draw):
    batch, length, heads, size, features = sizes(draw, 5, 4)
    past = draw.maybe(reals(draw, 2, batch, heads, draw.integer(0, 3), size))
    keys, width = length + (0 if past is None else past.shape[3]), heads * size
    form = _attention_form(draw) | {"num_heads": heads, "outputs": 1 if past is None else 2}
    mask = _padding_mask(draw, batch, length, keys, starts=not form["unidirectional"])
    if draw.op_type == "QAttention":
        dtype, columns = byte_type(draw), draw.choice([(), (3 * width,)])
        x, w = (
            codes(draw, np.uint8, batch, length, features),
            codes(draw, dtype, features, 3 * width),
        )
        scales = scales_of(draw), scales_of(draw, *columns)
        zeros = codes(draw, np.uint8), codes(draw, dtype, *columns)
        return ort_node(draw, x, w, reals(draw, 3 * width), *scales, mask, *zeros, past, **form)
    widths = draw.maybe([width, width, 2 * width]) if past is None else None
    total = sum(widths) if widths else 3 * width
    x, w, b = reals(draw, batch, length, features), reals(draw, features, total), reals(draw, total)
    bias = draw.maybe(reals(draw, draw.choice([1, batch]), draw.choice([1, heads]), length, keys))
    bias = bias if past is None else None
    return ort_node(draw, x, w, b, mask, past, bias, qkv_hidden_sizes=widths, **form)


@generates("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(draw):
    batch, length, heads, size, new = sizes(draw, 5, 4)
    form = _attention_form(draw) | {"num_heads": heads}
    new = length if form["unidirectional"] else new
    value_size, past, bias, outputs = size, [], None, 1
    if draw.chance(0.2):
        k, v = reals(draw, 2, batch, heads, new, size)
    else:
        if draw.chance():
            past, outputs = reals(draw, 2, batch, heads, draw.integer(0, 3), size), 3
        else:
            value_size, outputs = draw.integer(1, 4), draw.choice([1, 3])
        k, v = reals(draw, batch, new, heads * size), reals(draw, batch, new, heads * value_size)
        bias = draw.maybe(reals(draw, heads * (2 * size + value_size)))
    keys = new + (past.shape[3] if len(past) else 0)
    mask = _padding_mask(draw, batch, length, keys, starts=False)
    added = draw.maybe(reals(draw, 1, heads, length, keys))
    q = reals(draw, batch, length, heads * size)
    return ort_node(draw, q, k, v, bias, mask, added, *past, outputs=outputs, **form)


@generates("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(draw):
    kv_heads, group, length = sizes(draw, 3, 3)
    heads, size, dtype = kv_heads * group, 16, float_type(draw)
    stage = draw.choice(["prompt", "chunk", "token"])
    batch, length = 1 if stage == "chunk" else draw.integer(1, 3), 1 if stage == "token" else length
    past = 0 if stage == "prompt" else draw.integer(1, 4)
    total = past + length
    last = ints(draw, total, batch, low=0 if stage != "chunk" else total - 1)
    last[0] = total - 1
    cache = reals(draw, 2, batch, kv_heads, draw.choice([past, total + 2]), size, dtype=dtype)
    qkv = [reals(draw, batch, length, n * size, dtype=dtype) for n in (heads, kv_heads, kv_heads)]
    rotary, window = draw.flag(), draw.maybe(2, 0.3)
    angles = reals(draw, 12, 8)
    stage_shown = draw.choice([None, None, 1, 2])
    return ort_node(
        draw,
        *draw.choice([qkv, [np.concatenate(qkv, 2), None, None]]),
        *(cache if past or draw.chance() else [None, None]),
        last,
        np.int32(total),
        *(f(angles).astype(dtype) if rotary else None for f in (np.cos, np.sin)),
        draw.maybe(ints(draw, 12, batch, length).astype(np.int64), 0.3 if rotary else 0),
        draw.maybe(reals(draw, 1, heads, length, total, dtype=dtype), 0.3),
        draw.maybe(reals(draw, heads, dtype=dtype), 0.2),
        outputs=4 if stage_shown else 3,
        causal=0 if window is None and draw.chance(0.2) else None,
        do_rotary=rotary,
        kv_num_heads=kv_heads,
        local_window_size=window,
        num_heads=heads,
        qk_output=stage_shown,
        rotary_interleaved=draw.flag(),
        scale=draw.maybe(0.3),
        smooth_softmax=draw.maybe(1, 0.2),
        softcap=draw.maybe(2.0, 0.3),
    )


@generates("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(draw):
    (batch, length, heads), dtype = sizes(draw, 3), float_type(draw)
    turned = draw.choice([None, 4, 8])
    shape = draw.choice([(batch, length, heads * 8), (batch, heads, length, 8)])
    positions = ints(draw, 5, *draw.choice([(1,), (batch, length)])).astype(np.int64)
    cos, sin = reals(draw, 2, 10, (turned or 8) // 2, dtype=dtype)
    form = {"rotary_embedding_dim": turned, "num_heads": heads if turned else draw.maybe(heads)}
    x = reals(draw, *shape, dtype=dtype)
    return ort_node(draw, x, positions, cos, sin, interleaved=draw.flag(), **form)
