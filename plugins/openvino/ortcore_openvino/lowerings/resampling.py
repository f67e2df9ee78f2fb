"""Resize, Upsample and GridSample."""

import operator
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported, attributes, checked_axes, constant, dims, input_at
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite, forbid, require
from ortcore_openvino.building.numbers import arithmetic, floor_divide
from ortcore_openvino.building.tensor import (
    FLOAT,
    INT,
    Tensor,
    elementwise,
    finite,
    maximum,
    minimum,
    op,
    where,
)
from ortcore_openvino.table import FLOATS, all_of, lowers, only, ranks

_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_MODES = {"nearest": "nearest", "linear": "linear_onnx", "cubic": "cubic"}
# Before the floor: so many halves are added, less so many of the smallest possible step.
_ROUNDINGS = {
    "floor": (0, 0),
    "ceil": (2, 1),
    "round_prefer_ceil": (1, 0),
    "round_prefer_floor": (1, 1),
}
_MAX_RESIZED = 2**22
_ALIGNED_FRACTION = "with align_corners and fractional scales, OpenVINO places samples differently"


def _check_resize(node: ir.Node) -> str | None:
    given, sizes = attributes(node), dims(node.inputs[0])
    scales = constant(input_at(node, 1 if (node.version or 0) < 11 else 2))
    scaled = input_at(node, 3) is None
    if given.get("coordinate_transformation_mode") == "align_corners" and scaled:  # noqa: SIM102
        if scales is None or (scales % 1).any():
            return _ALIGNED_FRACTION
    if given["mode"] == "cubic" and sizes is not None and len(sizes) != 4:
        return "OpenVINO's cubic Resize takes only rank 4"
    if given["mode"] != "nearest" and scales is not None and "axes" not in given:  # noqa: SIM102
        if len(scales) > 2 and (scales[:2] != 1).any():
            return "OpenVINO interpolates only along spatial axes"
    return None


_CHECK_RESIZE = all_of(
    ranks(3, 5),
    only(
        mode=tuple(_MODES),
        coordinate_transformation_mode=_TRANSFORMS,
        nearest_mode=tuple(_ROUNDINGS),
        antialias=(0,),
        exclude_outside=(0,),
        keep_aspect_ratio_policy=("stretch",),
    ),
    _check_resize,
)


@lowers("Resize", since=11, types=FLOATS, constants=(2,), check=_CHECK_RESIZE)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    named = list(checked_axes(axes, x.rank))
    spatial = list(range(2, x.rank))
    if sizes and sizes.dims != (0,):
        amounts, basis = _spatial_sizes(x, sizes, named), "sizes"
    elif scales and scales.known().shape == (len(named),):
        factors = np.ones(x.rank, FLOAT)
        factors[named] = scales.known()
        if (factors[:2] != 1).any() or not (factors > 0).all():
            raise Unsupported("OpenVINO resizes only along spatial axes, by positive scales")
        amounts, basis = x.constant(factors[2:]), "scales"
        if slight := [axis for axis in spatial if 1 < factors[axis] < 2]:
            unchanged = shapes.shape_of(x, slight).to(FLOAT) * (factors[slight] - 1) < 1
            forbid(unchanged, "OpenVINO ignores a scale that leaves the size as it is")
    else:
        raise Unsupported("Resize needs one scale or one size for each axis")
    transform = coordinate_transformation_mode
    if mode == "nearest" and (basis == "sizes" or transform == "align_corners"):
        if basis == "scales":
            if (amounts.known() % 1).any():
                raise Unsupported(_ALIGNED_FRACTION)
            amounts = arithmetic(operator.mul, shapes.shape_of(x, spatial), amounts.to(INT))
        if transform == "align_corners" or not _is_enlarged_evenly(x, amounts):
            return _nearest(x, amounts, transform, nearest_mode)
    if mode != "nearest" and not assume_finite(x):
        forbid(~finite(x), "OpenVINO spreads NaN and infinities differently")
    return op(
        *("Interpolate", x, amounts, spatial),
        mode=_MODES[mode],
        shape_calculation_mode=basis,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode,
        cube_coeff=cubic_coeff_a,
        antialias=False,
        pads_begin=[0] * x.rank,
        pads_end=[0] * x.rank,
    )


def _is_enlarged_evenly(x: Tensor, sizes: Tensor) -> bool:
    old = x.dims[2:]
    return sizes.data is not None and all(old) and not (sizes.data % np.array(old)).any()


def _nearest(x: Tensor, sizes: Tensor, transform: str, rounding: str) -> Tensor:
    """In whole numbers. OpenVINO rounds the ratio of the sizes, and then misses ties and edges."""
    for axis in range(x.rank - 1, 1, -1):
        old = shapes.size_of(x, axis)
        new = shapes.entry(sizes, axis - 2)
        for size in (old, new):
            require(size, (0, _MAX_RESIZED), "the axis is too long to resample exactly")
        if old.data is not None and old.data == new.data:
            continue
        # Sample i lies at (2 * i * step + start) / (2 * whole).
        step, start, whole = old, old - new, new
        if transform == "asymmetric":
            start = old.constant(0)
        elif transform == "pytorch_half_pixel":
            start = where(new > 1, start, 0)
        elif transform == "align_corners":
            step, start, whole = old - 1, old.constant(0), maximum(new - 1, 1)
        halves, less = _ROUNDINGS[rounding]
        offset = start + whole * halves - less
        places = floor_divide(shapes.count_to(new), step * 2, offset, whole * 2)
        x = shapes.take(x, maximum(minimum(places, old - 1), 0), axis)
    return x


def _spatial_sizes(x: Tensor, sizes: Tensor, named: list[int]) -> Tensor:
    count, own = len(named), shapes.shape_of(x)
    if sizes.data is not None and sizes.dims == (count,):
        given = {**dict(enumerate(x.dims)), **dict(zip(named, sizes.integers()))}
        known = [given[axis] or 0 for axis in range(2, x.rank)]
        if (given[0], given[1]) == x.dims[:2] and all(x.dims[2:]) and min(known) > 0:
            return x.constant(known, INT)
    both = shapes.vector(shapes.reshape(sizes, [count]), own)
    order = [named.index(axis) if axis in named else count + axis for axis in range(x.rank)]
    wanted = shapes.take(both, order)
    changed = elementwise("NotEqual", shapes.take(wanted, [0, 1]), shapes.take(own, [0, 1]))
    forbid(changed, "OpenVINO resizes only along spatial axes")
    result = shapes.take(wanted, range(2, x.rank))
    forbid((wanted < 1) | (own < 1), "a size is not positive")
    return maximum(result, 1)


def _check_enlarging(node: ir.Node) -> str | None:
    scales = constant(input_at(node, 1))
    if node.op_type == "Resize" and (scales is None or (scales < 1).any()):
        return "version 10 of Resize does not define how to shrink"
    return None


_CHECK_UPSAMPLE = all_of(
    ranks(3, 5), only(mode=("nearest", "linear")), _check_resize, _check_enlarging
)


@lowers("Resize", until=10, types=FLOATS, constants=(2,), check=_CHECK_UPSAMPLE)
@lowers("Upsample", since=7, types=FLOATS, constants=(1,), check=_CHECK_UPSAMPLE)
def upsample(
    x: Tensor, given: Tensor | None = None, *, mode: str, scales: Sequence[float] = ()
) -> Tensor:
    factors = given or x.constant(scales)
    return resize(
        x,
        None,
        factors,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


_SAMPLERS = {"linear": "bilinear", "bilinear": "bilinear", "nearest": "nearest"}
_CHECK_GRID = only(mode=tuple(_SAMPLERS), padding_mode=("zeros", "border", "reflection"))


def _check_ties(node: ir.Node) -> str | None:
    given = attributes(node)
    if (given["mode"], given["padding_mode"]) == ("nearest", "reflection"):
        return "OpenVINO breaks ties differently after a reflection"
    return None


@lowers(
    "GridSample", types={0: FLOATS, 1: FLOATS}, check=all_of(ranks(4, 4), _CHECK_GRID, _check_ties)
)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    tame = op("Abs", grid) < 1e4
    forbid(~tame, "the grid reaches too far outside the image")
    return op(
        *("GridSample", x, where(tame, grid, 0)),
        align_corners=bool(align_corners),
        mode=_SAMPLERS[mode],
        padding_mode=padding_mode,
    )
