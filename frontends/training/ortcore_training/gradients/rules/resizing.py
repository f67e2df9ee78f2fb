"""Resize. It is linear and works on each axis apart, so resizing a probe shows its adjoint."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.rules.indexing import scatter_add
from ortcore_training.gradients.table import Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Tensor, arange, concat

_CROP = "tf_crop_and_resize"


def _entry(vector: Tensor, position: int, *, after: list[float]) -> Tensor:
    leading = vector.graph.tensor(np.array(after, np.float32)).cast_like(vector)
    return concat([leading, vector.slice(0, position, position + 1)], 0)


@gradient_rule("Resize")
def resize(
    call: Call,
    dy: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **given: Any,
) -> Tensors:
    transform, is_nearest = given["coordinate_transformation_mode"], given["mode"] == "nearest"
    scales, sizes = (None if v is None or v.dims == (0,) else v for v in (scales, sizes))
    if scales is not None and sizes is not None:
        raise Unsupported("it is unknown whether its scales or its sizes are empty", "shape")
    if sizes is not None and given["keep_aspect_ratio_policy"] != "stretch":
        raise Unsupported("it keeps the aspect ratio")
    if transform == "tf_half_pixel_for_nn" and not is_nearest:
        raise Unsupported("it interpolates with tf_half_pixel_for_nn")
    every_axis = range(x.rank)
    axes = given.get("axes") or every_axis
    have, want = (call.graph.shapes.of(y.value) or () for y in (call.y, x))
    for n, axis in enumerate(axes):
        is_scaled = scales is not None and (scales.constant is None or scales.constant[n] != 1)
        if have[axis] == want[axis] and not is_scaled and not transform.startswith("tf_"):
            continue
        copies = is_nearest and transform != _CROP
        counting = arange(x.graph, x.size(axis))
        # A row of pixel numbers, or else a row for each pixel, in which it alone is 1.
        rows = counting.unsqueeze(0) if copies else counting.unsqueeze(1).equals(counting)
        probe = (rows.cast(ir.DataType.FLOAT) if copies else rows.cast_like(dy)).unsqueeze(0, 1)
        region = None
        if roi is not None and transform == _CROP:
            start, end = (
                _entry(roi, n, after=[0, 0, 0]),
                _entry(roi, n + len(axes), after=[1, 1, 1]),
            )
            region = concat([start, end], 0)
        factors = scales and _entry(scales, n, after=[1, 1, 1])
        shape = sizes and [*probe.sizes()[:3], call.y.size(axis)]
        found = call.again(probe, region, factors, shape, axes=None, extrapolation_value=0.0)
        if copies:
            sources = found.squeeze(0, 1, 2).cast(ir.DataType.INT64)
            dy = scatter_add(dy, sources, axis, x.size(axis))
        else:
            dy = (dy.swap(axis, -1) @ found.squeeze(0, 1).swap()).swap(axis, -1)
    if call.needs(roi) and transform == _CROP:
        raise Unsupported("its region of interest varies")
    return dy, None, None
