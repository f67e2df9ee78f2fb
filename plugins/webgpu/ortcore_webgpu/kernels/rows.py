"""Softmax and layer normalization, in which some threads share each row."""

import math
from dataclasses import replace

import numpy as np

from ortcore.plugin import RowNormalization, Tensor, View, at_each_length
from ortcore_webgpu.planning.dispatches import Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace
from ortcore_webgpu.shaders.storage import narrowed

_THREADS = 128


def lanes_for(length: int, each: int, most: int) -> int:
    """The power of two of threads that share a row, with about `each` elements for each."""
    return at_each_length(_lanes, length, each, most)


def _lanes(length: int, each: int, most: int) -> int:
    lanes = 1
    while lanes < most and lanes * each < length:
        lanes *= 2
    return lanes


def softmax(trace: Trace, x: Tensor, first: int, last: int, *, logarithm: bool = False) -> View:
    width, inner = math.prod(x.shape[first : last + 1]), math.prod(x.shape[last + 1 :])
    out = trace.empty(x.shape, x.dtype)
    if not out.size:
        return out
    lanes, shape = lanes_for(width, 2, _THREADS), (math.prod(x.shape[:first]), width, inner)
    for y, part in trace.pieces([out.reshape(shape), trace.packed(x).reshape(shape)], [0]):
        rows = y.shape[0] * inner
        dispatch = Dispatch(
            ("softmax",),
            groups_for(rows, _THREADS // lanes),
            {"x": part},
            {"out": y},
            {"rows": rows, "width": width, "inner": inner, "lanes": lanes},
            constants={"LOGARITHM": logarithm, "ROUNDS": x.dtype == np.float16 and not logarithm},
        )
        trace.launch(dispatch)
    return out


def normalize_rows(
    trace: Trace, tensors: RowNormalization, width: int, epsilon: float, *, centred: bool
) -> None:
    x, skip, bias, gamma, beta, *results = tensors
    rows, lanes = x.size // width, lanes_for(width, 2, _THREADS)
    # A skip that repeats is not cut, and then neither is anything else.
    repeats = skip is not None and skip.size != x.size
    by_row = [view and view.reshape(view.size // width, width) for view in (x, skip, *results[:2])]
    by_row += [view.reshape(rows, 1) for view in results[2:]]
    for part, added, out, total, mean, inverse in trace.pieces(by_row, [] if repeats else [0]):
        sizes = {"rows": part.shape[0], "width": width, "skip_rows": (added or part).shape[0]}
        dispatch = Dispatch(
            ("layer_norm",),
            groups_for(part.shape[0], _THREADS // lanes),
            {"x": part, "skip": added, "bias": bias, "gamma": gamma, "beta": beta},
            {"out": out, "total": total, "mean": None, "inverse_deviation": None},
            {**sizes, "lanes": lanes, "epsilon": float(epsilon)},
            (f"fn rounded(x: f32) -> f32 {{ return {narrowed('x', x.dtype)}; }}",),
            {"CENTRED": centred},
        )
        trace.launch(dispatch, [out, total])
        # One dispatch would lack bindings for the statistics, which few models read.
        statistics = {"out": None, "total": None, "mean": mean, "inverse_deviation": inverse}
        trace.launch(replace(dispatch, writes=statistics), [mean, inverse])
