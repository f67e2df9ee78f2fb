"""Linear attention: a recurrence over one matrix of state for each head."""

import math

import numpy as np

from ortcore.plugin import Array, check_choice, check_positive, check_shape
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.attention import merge_heads, shared_matmul, split_heads
from ortcore_numpy.table import register


@register("LinearAttention", since=27)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    n_outputs: int = 2,
) -> tuple[Array, ...]:
    """The result, the last state and, if wanted, the state after each token."""
    xp = namespace(query)
    _check_rule(update_rule, decay, beta)
    q, k, v = _heads(query, key, value, q_num_heads, kv_num_heads, v_num_heads)
    batch, heads, length, key_size = k.shape
    shape = (batch, heads, key_size, v.shape[3])
    if past is not None:
        check_shape("past_state", past, *shape)
    state = xp.zeros(shape, np.float32) if past is None else past.astype(np.float32)
    gate = None if decay is None else xp.exp(_per_head("decay", decay, k, heads * key_size))
    rate = None if beta is None else _per_head("beta", beta, k, 1)
    state_type = query.dtype if past is None else past.dtype
    states = xp.empty((batch, length if n_outputs > 2 else 0, *shape[1:]), state_type)
    y = xp.empty((*q.shape[:3], v.shape[3]), np.float32)
    for t in range(length):
        now = (..., slice(t, t + 1), slice(None))
        update = v[now]
        if gate is not None:
            state *= gate[now].swapaxes(2, 3)
        if rate is not None:
            update = rate[now] * (update - k[now] @ state)
        state += k[now].swapaxes(2, 3) * update
        y[now] = shared_matmul(q[now], state)
        if n_outputs > 2:
            states[:, t] = state
    y *= scale or 1 / math.sqrt(key_size)
    return merge_heads(y).astype(query.dtype, copy=False), state.astype(state_type), states


def _check_rule(rule: str, decay: Array | None, beta: Array | None) -> None:
    check_choice("update_rule", rule, "linear", "gated", "delta", "gated_delta")
    for name, given, needed in (("decay", decay, "gated" in rule), ("beta", beta, "delta" in rule)):
        if needed != (given is not None):
            raise ValueError(f"update_rule {rule!r} {'needs' if needed else 'takes no'} {name}")


def _heads(
    query: Array, key: Array, value: Array, q_heads: int, k_heads: int, v_heads: int
) -> tuple[Array, Array, Array]:
    """Each as [batch, heads, length, size], with a key head for each value head."""
    q, k = split_heads(widened(query), q_heads, "query"), split_heads(widened(key), k_heads, "key")
    v = split_heads(widened(value), v_heads or k_heads, "value")
    check_shape("key", key, *query.shape[:2], k_heads * q.shape[3])
    check_shape("value", value, *query.shape[:2], "heads * size")
    check_positive(d_k=k.shape[3], d_v=v.shape[3])
    if q_heads % k_heads or v_heads % k_heads or (v_heads and q_heads != k_heads):
        raise ValueError(
            f"{q_heads} query heads and {v.shape[1]} value heads do not fit {k_heads} key heads"
        )
    if v_heads:
        q, k = q.repeat(v_heads // k_heads, 1), k.repeat(v_heads // k_heads, 1)
    return q, k, v


def _per_head(name: str, x: Array, k: Array, other_width: int) -> Array:
    """An operand with a value for each head, or else `other_width` values, split into heads."""
    batch, heads, length, _ = k.shape
    check_shape(name, x, batch, length, other_width if x.shape[2:] == (other_width,) else heads)
    return split_heads(widened(x), min(heads, x.shape[2]), name)
