"""Rotary position embeddings, alone and on the way into GroupQueryAttention's caches."""

from typing import Any

from ortcore.plugin import Angles, NewTokens, View
from ortcore_cuda.kernels import source
from ortcore_cuda.planning.trace import Trace


def _angle_arguments(angles: Angles | None) -> dict[str, Any]:
    cos, sin, pairs, interleaved, positions = angles or (None, None, 0, False, None)
    rows, pitch = cos.shape if cos else (0, 0)
    return {
        "cos": cos,
        "sin": sin,
        "angles": rows,
        "angle_pitch": pitch,
        "pairs": pairs,
        "interleaved": interleaved,
        "positions": positions,
        "position_strides": positions.strides if positions else (),
    }


def _by_token(trace: Trace, like: View) -> View:
    """New heads that lie side by side."""
    batch, heads, length, size = like.shape
    return trace.empty((batch, length, heads, size), like.dtype).transpose((0, 2, 1, 3))


def rotate(trace: Trace, x: View, angles: Angles) -> View:
    out = _by_token(trace, x)
    _, heads, length, size = x.shape
    trace.for_each(
        source("rotate", T=x.dtype),
        out=out,
        x=x,
        x_strides=x.strides,
        fault=trace.fault(),
        items=x.size,
        heads=heads,
        length=length,
        size=size,
        **_angle_arguments(angles),
    )
    return out


def append_heads(trace: Trace, new: NewTokens) -> View:
    batch, kv_heads, length, size = new.k.shape
    turned = _by_token(trace, new.q) if new.angles else None
    heads = new.q.shape[1] if turned else 0
    trace.for_each(
        source("append_heads", T=new.q.dtype),
        turned=turned,
        keys=new.keys,
        values=new.values,
        q=new.q,
        k=new.k,
        v=new.v,
        last_keys=new.last_keys,
        fault=trace.fault(),
        q_strides=new.q.strides,
        k_strides=new.k.strides,
        v_strides=new.v.strides,
        key_strides=new.keys.strides,
        value_strides=new.values.strides,
        items=batch * length * (heads + 2 * kv_heads) * size,
        heads=heads,
        kv_heads=kv_heads,
        length=length,
        size=size,
        is_prompt=new.is_prompt,
        past_length=new.past_length,
        cache_length=new.keys.shape[2],
        max_keys=new.max_keys,
        kept=new.kept,
        **_angle_arguments(new.angles),
    )
    return turned or new.q
