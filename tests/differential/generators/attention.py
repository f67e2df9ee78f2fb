"""Attention and recurrent networks."""

import numpy as np

from tests.differential.case import ORT, REFERENCE
from tests.differential.generators.products import finite
from tests.differential.registry import generates


def _packed(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


@generates("Attention")
def attention(draw):
    dtype, batch, shared = draw.dtype(), draw.integer(1, 2), draw.integer(1, 2)
    heads = shared * draw.integer(1, 3)
    queries, keys, size, value_size = (draw.size(empty=False) for _ in range(4))
    past = draw.integer(1, 3) if draw.chance(0.4) else 0
    q = finite(draw, (batch, heads, queries, size), dtype)
    k, v = (finite(draw, (batch, shared, keys, n), dtype) for n in (size, value_size))
    caches = [finite(draw, (batch, shared, past, n), dtype) for n in (size, value_size)]
    mask_shape = (*draw.broadcastable((batch, heads)), queries, past + keys)
    mask = draw.choice([None, draw.tensor(mask_shape, bool), finite(draw, mask_shape, dtype)])
    counted = not past and draw.chance(0.4)
    is_packed, causal, softcap = draw.chance(), draw.flag(), draw.maybe(2.0, 0.3)
    stage, outputs = draw.integer(0, 3), draw.choice([3, 4]) if past else 1
    case = draw.node(
        *(map(_packed, (q, k, v)) if is_packed else (q, k, v)),
        mask,
        *(caches if past else ()),
        nonpad_kv_seqlen=draw.random.integers(0, keys + 1, batch) if counted else None,
        q_num_heads=heads if is_packed else None,
        kv_num_heads=shared if is_packed else None,
        is_causal=causal,
        scale=draw.maybe(0.3),
        softcap=softcap,
        left_window_size=draw.maybe(draw.integer(0, 2)),
        right_window_size=None if causal else draw.maybe(draw.integer(0, 2)),
        qk_matmul_output_mode=stage,
        outputs=outputs,
        slack=4,
    )
    case.distrust(
        ORT, "aligns the causal mask with the last key", causal and past and queries != keys
    )
    case.distrust(ORT, "shows a hidden score as a finite number", outputs == 4 and stage == 2)
    return case.distrust(
        REFERENCE, "caps the raw scores too", outputs == 4 and stage == 0 and softcap
    )


@generates("RotaryEmbedding")
def rotary_embedding(draw):
    dtype, half = draw.dtype(), draw.integer(1, 3)
    batch, heads, length = draw.shape(3, 3, empty=False)
    spare = 2 * draw.integer(0, 1)
    x = finite(draw, (batch, heads, length, 2 * half + spare), dtype)
    positions = draw.maybe(draw.random.integers(0, 7, (batch, length)))
    invalid = positions is not None and draw.chance(0.1)
    if invalid:
        positions[0, 0] = 7
    cache = (batch, length, half) if positions is None else (7, half)
    is_packed = draw.chance()
    return draw.node(
        _packed(x) if is_packed else x,
        finite(draw, cache, dtype),
        finite(draw, cache, dtype),
        positions,
        interleaved=draw.flag(),
        num_heads=heads if is_packed else None,
        rotary_embedding_dim=2 * half if spare else None,
        slack=4,
        invalid=invalid,
    )


@generates("LinearAttention")
def linear_attention(draw):
    dtype, rule = draw.dtype(), draw.choice(["linear", "gated", "delta", "gated_delta"])
    batch, length, key_size, value_size = draw.shape(4, 4, empty=False)
    k_heads, factor = draw.integer(1, 2), draw.integer(1, 3)
    compact = draw.version >= 29 and draw.chance()
    q_heads, v_heads = (k_heads, k_heads * factor)[:: 1 if compact else -1]

    def tokens(width):
        return finite(draw, (batch, length, width), dtype, 0.5)

    return draw.node(
        *map(tokens, (q_heads * key_size, k_heads * key_size, v_heads * value_size)),
        draw.maybe(finite(draw, (batch, v_heads, key_size, value_size), dtype)),
        -abs(tokens(v_heads * draw.choice([1, key_size]))) if "gated" in rule else None,
        tokens(draw.choice([1, v_heads])) if "delta" in rule else None,
        q_num_heads=q_heads,
        kv_num_heads=k_heads,
        v_num_heads=v_heads if compact else None,
        update_rule=rule,
        scale=draw.maybe(0.3),
        outputs=draw.integer(2, len(draw.schema.outputs)),
        slack=4,
    )


# With how many of alpha and beta each takes.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


def _activations(draw, count):
    names = [draw.choice(list(_ACTIVATIONS)) for _ in range(count)]
    alphas, betas = (
        [draw.choice([0.25, 0.5]) for name in names if _ACTIVATIONS[name] > n] for n in (0, 1)
    )
    return {
        "activations": names,
        "activation_alpha": alphas or None,
        "activation_beta": betas or None,
    }


@generates("RNN", "GRU", "LSTM")
def recurrent(draw):
    gates, functions, states = {"RNN": (1, 1, 1), "GRU": (3, 2, 1), "LSTM": (4, 3, 2)}[draw.op_type]
    dtype, direction = draw.dtype(), draw.choice([None, "reverse", "bidirectional"])
    directions = 2 if direction == "bidirectional" else 1
    length, batch, width, hidden = draw.shape(4, 4, empty=False)
    layout, invalid = draw.version >= 14 and draw.chance(0.3), draw.chance(0.05)
    lengths = draw.maybe(draw.random.integers(0, length + 1, batch).astype(np.int32), 0.4)
    options = {"clip": draw.maybe(0.8, 0.2)}
    if draw.chance(0.3):
        options |= _activations(draw, functions * directions)
    if draw.op_type == "GRU":
        options["linear_before_reset"] = draw.flag()
    if draw.op_type == "LSTM":
        options["input_forget"] = draw.maybe(1, 0.2)
        options["P"] = draw.maybe(finite(draw, (directions, 3 * hidden), dtype, 0.5))
    state = (batch, directions, hidden) if layout else (directions, batch, hidden)
    case = draw.node(
        finite(draw, (batch, length, width) if layout else (length, batch, width), dtype),
        finite(draw, (directions, gates * hidden, width + invalid), dtype, 0.5),
        finite(draw, (directions, gates * hidden, hidden), dtype, 0.3),
        draw.maybe(finite(draw, (directions, 2 * gates * hidden), dtype, 0.5)),
        lengths,
        *(draw.maybe(finite(draw, state, dtype)) for _ in range(states)),
        direction=direction,
        hidden_size=hidden,
        layout=int(layout),
        **options,
        outputs=draw.integer(1, 1 + states),
        slack=10,
        invalid=invalid,
    )
    ignored = lengths is not None or any(map(options.get, ("clip", "activations", "input_forget")))
    return case.distrust(REFERENCE, "ignores lengths, clip, activations and input_forget", ignored)
