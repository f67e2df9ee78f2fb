"""What Resize and Upsample do to a tensor, for any device: every filter is separable.

Each kernel here reads only its input's shape and type, and gives a `Resampling`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.operands import check_choice, check_shape, integers
from ortcore.kit.registry import KernelRegistry
from ortcore.kit.resize import ResizedAxis, cubic_filter, linear_filter
from ortcore.kit.shapes import checked_axes
from ortcore.kit.view_kernels import NEWEST_OPSET

resampling_kernels = KernelRegistry(newest={"": NEWEST_OPSET})
register = resampling_kernels.register


class Method(NamedTuple):
    mode: str
    transform: str
    rounding: str = "floor"
    antialias: int = 0
    cubic_a: float = -0.75
    exclude_outside: int = 0
    extrapolation: float = 0.0


class Taps(NamedTuple):
    """The pixels that each new one reads and their weights, as [taps, new size]."""

    pixels: Array
    weights: Array | None
    # The new pixels that take the extrapolation value.
    outside: Array


class Resampling(NamedTuple):
    shape: tuple[int, ...]
    # For each axis that changes, in the order that takes the least work.
    taps: Mapping[int, Taps]
    extrapolation: float


@functools.lru_cache(maxsize=256)
def _taps(axis: ResizedAxis, method: Method, _exact: bool) -> Taps | None:
    """None if the axis stays as it is. `_exact` keeps equal scales of two types apart."""
    at, own = axis.positions(method.transform), np.arange(axis.new)
    is_crop = method.transform == "tf_crop_and_resize"
    if axis.old == axis.new and (np.array_equal(at, own) or (axis.scale == 1 and not is_crop)):
        return None
    outside = np.flatnonzero(is_crop & ((at < 0) | (at > axis.old - 1)))
    if method.mode == "nearest":
        return Taps(axis.nearest(method.transform, method.rounding)[None], None, outside)
    is_linear = method.mode == "linear"
    squeeze = min(float(axis.scale), 1) if method.antialias else 1
    reach = math.ceil((1 if is_linear else 2) / squeeze)
    pixels = np.floor(at) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = (pixels - at) * squeeze
    weights = linear_filter(distance) if is_linear else cubic_filter(distance, method.cubic_a)
    if method.exclude_outside:
        weights = weights * ((pixels >= 0) & (pixels < axis.old))
    total = weights.sum(0)
    weights = weights / np.where(total == 0, 1, total)
    return Taps(pixels.clip(0, axis.old - 1).astype(np.intp), weights, outside)


def _resampling(
    x: Array, axes: Mapping[int, ResizedAxis], method: Method, roundings: Mapping[int, str]
) -> Resampling:
    """`roundings` replaces the method's for some axes."""
    shape = tuple(axes[i].new if i in axes else size for i, size in enumerate(x.shape))
    if 0 in shape:
        return Resampling(shape, {}, method.extrapolation)
    if not x.size:
        raise ValueError(f"cannot resize the empty shape {list(x.shape)} to {list(shape)}")
    if method.mode != "nearest" and x.dtype.kind in "Ob":
        raise ValueError(f"mode {method.mode!r} needs numbers to interpolate")
    changes = {}
    # Shrink first, and do the last axis, which is the slowest to gather along, while it is small.
    for i in sorted(axes, key=lambda i: (axes[i].new > axes[i].old, -i * axes[i].scale)):
        own = method._replace(rounding=roundings[i]) if i in roundings else method
        if taps := _taps(axes[i], own, isinstance(axes[i].scale, Fraction)):
            changes[i] = taps
    return Resampling(shape, changes, method.extrapolation)


def _by_scales(sizes: Sequence[int], scales: Sequence[float]) -> list[ResizedAxis]:
    if len(scales) != len(sizes) or not all(0 < scale < math.inf for scale in scales):
        raise ValueError(f"scales must be {len(sizes)} positive numbers, not {list(scales)}")
    return [
        ResizedAxis(old, int(np.float32(old * scale)), scale) for old, scale in zip(sizes, scales)
    ]


def _by_sizes(old: Sequence[int], new: Sequence[int], policy: str) -> list[ResizedAxis]:
    if len(new) != len(old) or min(new, default=0) < 0:
        raise ValueError(f"sizes must be {len(old)} sizes, not {list(new)}")
    scales = [Fraction(after, before or 1) for before, after in zip(old, new)]
    if policy == "stretch":
        return list(map(ResizedAxis, old, new, scales))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [ResizedAxis(size, math.floor(size * scale + Fraction(1, 2)), scale) for size in old]


def _given(operand: Array | None) -> Array | None:
    """Version 11 has no optional inputs, so models leave one out by making it empty."""
    return operand if operand is not None and operand.size else None


@register("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Resampling:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    check_choice("mode", mode, "nearest", "linear", "cubic")
    ResizedAxis.check_modes(transform, nearest_mode)
    check_choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    positions = checked_axes(axes or None, x.ndim)
    old = [x.shape[i] for i in positions]
    roi, scales, sizes = map(_given, (roi, scales, sizes))
    if scales is not None and sizes is None:
        changes = _by_scales(old, scales.ravel().tolist())
    elif sizes is not None and scales is None:
        changes = _by_sizes(old, integers(sizes), policy)
    else:
        raise ValueError("exactly one of scales and sizes must be given")
    if transform == "tf_crop_and_resize" and roi is not None:
        check_shape("roi", roi, 2 * len(old))
        if not all(map(math.isfinite, roi.tolist())):
            raise ValueError(f"roi must be finite, not {roi.tolist()}")
        starts, ends = roi.reshape(2, -1).tolist()
        changes = [a._replace(start=s, end=e) for a, s, e in zip(changes, starts, ends)]
    method = Method(
        mode,
        transform,
        nearest_mode,
        antialias,
        cubic_coeff_a,
        exclude_outside,
        extrapolation_value,
    )
    return _resampling(x, dict(zip(positions, changes)), method, {})


@register("Resize", since=10, until=10)
def resize_10(x: Array, scales: Array | Sequence[float], *, mode: str = "nearest") -> Resampling:
    """The text names no transform; this is the one that runtimes have always used."""
    mode = "linear" if mode == "bilinear" else mode
    check_choice("mode", mode, "nearest", "linear")
    factors = scales if isinstance(scales, Sequence) else scales.ravel().tolist()
    changes = dict(enumerate(_by_scales(x.shape, factors)))
    # Shrinking takes the later of two pixels, and growing the earlier.
    roundings = {i: "ceil" for i, axis in changes.items() if axis.scale < 1}
    return _resampling(x, changes, Method(mode, "asymmetric"), roundings)


@register("Upsample", since=7, until=10)
def upsample(
    x: Array, given: Array | None = None, *, mode: str, scales: Sequence[float] = ()
) -> Resampling:
    factors = list(scales) if given is None else given.ravel().tolist()
    if any(scale < 1 for scale in factors):
        raise ValueError(f"scales must be at least 1, not {factors}")
    return resize_10(x, factors, mode=mode)
