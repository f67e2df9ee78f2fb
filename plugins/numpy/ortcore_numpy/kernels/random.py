"""Random operators. A seeded node gives the same series of results in every session."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from ortcore.plugin import Array
from ortcore_numpy.arrays import namespace, scalar, widened
from ortcore_numpy.kernels.casts import convert, element_type
from ortcore_numpy.table import register

# Gives the generator for one call. A string, because importing numpy.random takes time.
Source = Callable[[], "np.random.Generator"]


def _source(seed: float | None) -> Source:
    if seed is None:
        # Fresh entropy for each call, so that forked processes do not repeat one another.
        return lambda: np.random.default_rng()
    generator = np.random.default_rng(list(struct.pack("<d", seed)))
    return lambda: generator


def _random(*op_types: str) -> Callable[[Callable[..., Any]], None]:
    """Register a function whose first parameter is the node's source of random numbers."""

    def decorate(function: Callable[..., Any]) -> None:
        def bind(*, seed: float | None = None, **attributes: Any) -> Callable[..., Any]:
            return functools.partial(function, _source(seed), **attributes)

        register(*op_types, factory=True)(bind)

    return decorate


def _layout(
    like: Array | None, shape: Sequence[int] = (), dtype: int | None = None
) -> tuple[Sequence[int], np.dtype[Any]]:
    """The result's shape and type, from the attributes or else from the input."""
    if like is None:
        return shape, element_type(TensorProto.FLOAT if dtype is None else dtype)
    return like.shape, like.dtype if dtype is None else element_type(dtype)


@_random("RandomUniform", "RandomUniformLike")
def random_uniform(
    source: Source, like: Array | None = None, *, low: float, high: float, **layout: Any
) -> Array:
    shape, dtype = _layout(like, **layout)
    y = np.asarray(low + (high - low) * source().random(shape)).astype(dtype)
    # Rounding can reach the bound that the range excludes.
    return np.where(widened(y) == high, np.array(low, dtype), y)


@_random("RandomNormal", "RandomNormalLike")
def random_normal(
    source: Source, like: Array | None = None, *, mean: float, scale: float, **layout: Any
) -> Array:
    shape, dtype = _layout(like, **layout)
    return source().normal(mean, scale, shape).astype(dtype)


@_random("Bernoulli")
def bernoulli(source: Source, p: Array, *, dtype: int | None = None) -> Array:
    shape, result_type = _layout(p, dtype=dtype)
    return np.asarray(source().random(shape) < widened(p)).astype(result_type)


@_random("Multinomial")
def multinomial(
    source: Source, logits: Array, *, dtype: int = TensorProto.INT32, sample_size: int = 1
) -> Array:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"the input must have shape [batch, classes], not {logits.shape}")
    if sample_size < 1:
        raise ValueError(f"sample_size must be positive, not {sample_size}")
    logits = logits.astype(np.float64)
    edges = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
    if np.isnan(edges).any():
        raise ValueError("each row needs a finite log-probability, and no NaN or +inf")
    draws = source().random((len(logits), sample_size)) * edges[:, -1:]
    y = np.empty(draws.shape, element_type(dtype))
    for row, row_edges in enumerate(edges):
        y[row] = row_edges.searchsorted(draws[row], side="right")
    return y


def _all_kept(x: Array, mask_type: Any, n_outputs: int) -> tuple[Array, ...]:
    return (x,) if n_outputs == 1 else (x, namespace(x).ones(x.shape, mask_type))


@register("Dropout", since=12, factory=True)
def bind_dropout(*, seed: float | None = None, n_outputs: int) -> Callable[..., tuple[Array, ...]]:
    source = _source(seed)

    def dropout(
        x: Array, ratio: Array | None = None, training: Array | None = None
    ) -> tuple[Array, ...]:
        if training is None or not scalar(training, "training_mode"):
            return _all_kept(x, bool, n_outputs)
        share = 0.5 if ratio is None else scalar(widened(ratio), "ratio")
        if not 0 <= share < 1:
            raise ValueError(f"ratio must be at least 0 and below 1, not {share}")
        mask = namespace(x).asarray(source().random(x.shape) >= share)
        return convert(widened(x) * mask / (1 - share), x.dtype), mask

    return dropout


@register("Dropout", since=7, until=11)
def dropout_7(x: Array, *, ratio: float = 0.5, version: int, n_outputs: int) -> tuple[Array, ...]:
    """These versions have no training mode."""
    return _all_kept(x, bool if version >= 10 else x.dtype, n_outputs)
