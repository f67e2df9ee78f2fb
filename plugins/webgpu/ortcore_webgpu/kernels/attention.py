"""Attention as one kernel, rotary positions, and the writing of a key-value cache."""

from dataclasses import replace
from typing import Any

import numpy as np

from ortcore.plugin import Angles, NewTokens, Scoring, View, greatest
from ortcore_webgpu.planning.dispatches import Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace

# Of attention.wgsl. Larger heads would not fit in workgroup memory.
_ROWS, _THREADS, _MAX_HEAD_SIZE = 8, 64, 256
# With fewer groups a GPU idles, so the keys are cut into parts of about so many.
_BUSY_GROUPS, _PART_KEYS, _MAX_PARTS = 64, 256, 32
_MERGE = "attention", "merge_parts"


def _by_token(trace: Trace, like: View, size: int) -> View:
    """Heads are stored side by side, so the usual Transpose and Reshape after them are free."""
    batch, heads, length, _ = like.shape
    return trace.empty((batch, length, heads, size), like.dtype).transpose((0, 2, 1, 3))


def _bound(window: int, longest: int) -> int:
    """A window that is longer than any distance sets no bound."""
    return -1 if window > longest else window


def attend(
    trace: Trace, q: View, k: View, v: View, mask: View | None, scoring: Scoring
) -> View | None:
    (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    if max(head_size, value_size) > _MAX_HEAD_SIZE:
        return None
    out, group = _by_token(trace, q, value_size), heads // kv_heads
    groups, parts = batch * kv_heads * groups_for(queries * group, _ROWS), 1
    if keys > _PART_KEYS and groups < _BUSY_GROUPS:
        parts = min(groups_for(keys, _PART_KEYS), _MAX_PARTS)
    rows = batch * queries * heads
    partial = trace.empty((rows, parts, value_size + 2) if parts > 1 else (), np.dtype(np.float32))
    views = {"q": q, "k": k, "v": v, "mask": mask}
    if not all(map(trace.fits, [out, partial, *views.values()])):
        return None
    first = -1 if scoring.first_position is None else scoring.first_position
    longest = greatest(keys + queries + first + 1)
    factors = "q_scale", "k_scale", "scale", "divisor", "softcap"
    parameters = {
        **{f"{name}_strides": x.strides if x else () for name, x in (*views.items(), ("out", out))},
        **{name: float(getattr(scoring, name)) for name in factors},
        "parts": parts,
        "kv_heads": kv_heads,
        "group": group,
        "queries": queries,
        "keys": keys,
        "head_size": head_size,
        "value_size": value_size,
        "first_position": first,
        "left": _bound(scoring.left, longest),
        "right": _bound(scoring.right, longest),
        "zero_blind": scoring.zero_blind,
        "zero_nans": scoring.zero_nans,
    }
    widths = int(groups_for(max(head_size, value_size), _THREADS))
    dispatch = Dispatch(
        ("attention",),
        groups * parts,
        {**views, "last_keys": scoring.last_keys, "sinks": scoring.sinks},
        {"out": out, "partial": partial},
        parameters,
        constants={"WIDTHS": widths, "IS_CAPPED": bool(scoring.softcap)},
        other_files=_MERGE,
    )
    trace.launch(dispatch)
    if parts > 1:
        trace.launch(replace(dispatch, files=_MERGE, groups=rows))
    return out


def _turn(
    trace: Trace, out: View, x: View, angles: Angles | None, new: NewTokens | None, **cache: Any
) -> View:
    """One dispatch of rotate.wgsl."""
    cos, sin, pairs, interleaved, positions = angles or (None, None, 0, False, None)
    parameters = {
        "x_strides": x.strides,
        "out_strides": out.strides,
        "position_strides": positions.strides if positions else (),
        "items": x.size,
        **dict(zip(("heads", "length", "size"), x.shape[1:])),
        **dict(zip(("angles", "angle_pitch"), cos.shape if cos else (0, 0))),
        "pairs": pairs,
        "interleaved": interleaved,
        **{
            name: getattr(new, name, 0) for name in ("is_prompt", "past_length", "max_keys", "kept")
        },
        "cache_length": 0,
        **cache,
    }
    last_keys = new.last_keys if new else None
    reads = {"x": x, "cos": cos, "sin": sin, "positions": positions, "last_keys": last_keys}
    groups = groups_for(x.size)
    trace.launch(Dispatch(("rotate",), groups, reads, {"out": out}, parameters, can_fault=True))
    return out


def rotate(trace: Trace, x: View, angles: Angles) -> View:
    return _turn(trace, _by_token(trace, x, x.shape[3]), x, angles, None)


def append_heads(trace: Trace, new: NewTokens) -> View:
    q, length = new.q, new.keys.shape[2]
    if new.angles:
        q = _turn(trace, _by_token(trace, q, q.shape[3]), q, new.angles, new)
    _turn(trace, new.keys, new.k, new.angles, new, cache_length=length)
    _turn(trace, new.values, new.v, None, new, cache_length=length)
    return q
