"""Random operators. An element is a hash of its position and of a key that each run draws."""

import math
import struct
from typing import Any

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_native import functions
from ortcore_native.kernels.elementwise import Checked
from ortcore_native.language import (
    BOOL,
    F32,
    F64,
    I64,
    U64,
    Builder,
    DType,
    Pointer,
    Value,
    computed_in,
    rounded_to,
    sqrt,
    where,
)
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import ANY, FLOATS, lowers
from ortcore_native.lowering.tensors import Constant, Shape, Tensor
from ortcore_native.operators.casts import cast, converted, named_type
from ortcore_native.operators.generators import counted, filled
from ortcore_native.operators.movement import product

# SplitMix64's constants.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def _hashed(key: Value, position: Value) -> Value:
    bits = key + (position.to(U64) + 1) * _STEP
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    return bits ^ (bits >> 31)


def draw_key(k: Builder, seed: Pointer, runs: Pointer, key: Pointer) -> None:
    for _ in k.tasks():
        key[0] = _hashed(_hashed(seed[0], k.constant(0)), runs.atomic("add", 1))


def _fraction(key: Value, position: Value) -> Value:
    """At least 0 and below 1."""
    one = int(np.float64(1).view(U64))
    return (_hashed(key, position) >> 12 | one).bits_as(F64) - 1


def _uniform(key: Value, position: Value, *, low: float, high: float, to: DType) -> Value:
    y = rounded_to(converted(low + (high - low) * _fraction(key, position), to=to), to)
    # Rounding can reach the bound that the range excludes.
    return where(y == high, low, y)


def _normal(key: Value, position: Value, *, mean: float, scale: float, to: DType) -> Value:
    """By Box and Muller's method."""
    radius = sqrt(-2 * functions.log(1 - _fraction(key, 2 * position)))
    angle = 2 * math.pi * _fraction(key, 2 * position + 1)
    return converted(mean + scale * radius * functions.cos(angle), to=to)


def _bernoulli(key: Value, position: Value, chance: Value) -> Value:
    return _fraction(key, position) < chance.to(F64)


def _key_and_positions(p: Program, shape: Shape, seed: float | None) -> tuple[Tensor, Tensor]:
    """Each node counts its own runs, so a seeded one gives the same series in every session."""
    if p.chance is None:
        p.conversions.chance_inputs = len(p.inputs)
        p.chance = p.input(U64, [None]), p.input(I64, [None])
    source, runs = (x.sliced(0, p.conversions.random_nodes, 1) for x in p.chance)
    p.conversions.random_nodes += 1
    if seed is not None:
        source = p.view(Constant.of(np.frombuffer(struct.pack("<d", seed), U64)))
    p.launch(draw_key, source, runs, key := p.new((), U64), tasks=1, work=1)
    return key, p.reshape(counted(p, 0, product(shape)), shape)


@lowers("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", types=ANY)
def random_numbers(
    p: Program,
    like: Tensor | None = None,
    *,
    shape: Shape = (),
    dtype: int | None = None,
    seed: float | None = None,
    **distribution: Any,
) -> Tensor:
    to = named_type(dtype) if dtype is not None else F32 if like is None else like.dtype
    if computed_in(to).kind != "f":
        raise ValueError(f"its numbers cannot be of type {to}")
    wanted = like.shape if like else tuple(p.natural(n, "a size is negative") for n in shape)
    function = _uniform if "low" in distribution else _normal
    return p.map(function, *_key_and_positions(p, wanted, seed), dtype=to, to=to, **distribution)


@lowers("Bernoulli", types=FLOATS)
def bernoulli(
    p: Program, chance: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    drawn = p.map(_bernoulli, *_key_and_positions(p, chance.shape, seed), chance, dtype=BOOL)
    return cast(p, drawn, chance.dtype if dtype is None else named_type(dtype))


def _is_kept(key: Value, position: Value, ratio: Value, is_training: Value) -> Checked:
    is_valid = (ratio >= 0) & (ratio < 1)
    is_dropped = is_training & (_fraction(key, position) < ratio.to(F64))
    return Checked(~is_dropped, is_training & ~is_valid)


def _rescaled(x: Value, is_kept: Value, ratio: Value, is_training: Value) -> Value:
    return where(is_training, x * is_kept.to(x.dtype) / (1 - ratio.to(x.dtype)), x)


@lowers("Dropout", since=12, types=FLOATS)
def dropout(
    p: Program,
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training is None or (training.constant is not None and not training.constant.any()):
        return x, filled(p, x.shape, np.ones((), BOOL))
    if seed is not None:
        raise Unsupported("the standard's tests fix its seeded masks to NumPy's")
    mode = p.reshape(ratio or Constant.of(0.5, F32), ()), p.reshape(training, ())
    fault = "its ratio must be at least 0 and below 1"
    drawn = p.map(_is_kept, *_key_and_positions(p, x.shape, None), *mode, dtype=BOOL, fault=fault)
    mask = p.view(drawn)
    return p.map(_rescaled, x, mask, *mode), mask


@lowers("Dropout", since=7, until=11, types=FLOATS)
def dropout_without_training(
    p: Program, x: Tensor, *, ratio: float = 0.5, version: int
) -> tuple[Tensor, Tensor]:
    return x, filled(p, x.shape, np.ones((), BOOL if version >= 10 else x.dtype))
