"""Convolutions, pools and resampling."""

import numpy as np

from tests.frontends.training.gradients.cases.drawing import ints
from tests.frontends.training.gradients.checking import Case, Fed


def _convolution(r, name, image, kernel, channels=(2, 3), group=1, **given):
    inputs, outputs = channels
    x = r(r.sizes(1)[0], group * inputs, *(size + r.sizes(1, 0)[0] for size in image))
    w = (group * outputs, inputs) if name == "Conv" else (group * inputs, outputs)
    operands = [x, r(*w, *kernel) / 4, r(group * outputs)]
    return Case(name, operands, {"kernel_shape": kernel, "group": group, **given})


def convolutions(r):
    for name in ("Conv", "ConvTranspose"):
        yield _convolution(r, name, [5], [3], pads=[2, 0])
        yield _convolution(r, name, [4, 4], [1, 1])
        yield _convolution(r, name, [5, 6], [1, 1], strides=[2, 3])
        yield _convolution(r, name, [6, 7], [3, 2], pads=[1, 0, 2, 1], strides=[2, 3], group=2)
        yield _convolution(r, name, [7, 6], [2, 3], dilations=[3, 2], strides=[2, 1])
        yield _convolution(r, name, [5, 5], [3, 3], pads=[1] * 4, group=2, dilations=[1, 2])
        yield _convolution(r, name, [5, 5], [3, 2], (1, 1), 3, pads=[1, 1, 0, 1], strides=[1, 2])
        yield _convolution(r, name, [5], [3], (1, 2), 3)
        yield _convolution(r, name, [3, 4, 4], [2, 3, 1], strides=[1, 2, 2], pads=[1, 0, 0] * 2)
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID"):
            yield _convolution(r, name, [6, 6], [4, 3], auto_pad=mode, strides=[1, 2])
    yield _convolution(r, "Conv", [4], [2], pads=[3, 2])
    yield _convolution(r, "ConvTranspose", [3, 3], [3, 2], strides=[2, 3], output_padding=[1, 2])
    given = {"strides": [2], "output_shape": [8]}
    yield Case("ConvTranspose", [r(2, 2, 4), r(2, 3, 3)], given, declared="static")
    given = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [1, 2]}
    yield Case("Col2Im", [r(2, 12, 12), ints(6, 5), ints(3, 2)], given)


def pools(r):
    for name in ("MaxPool", "AveragePool", "LpPool"):
        for image, given in [
            ([6], {"kernel_shape": [3], "pads": [1, 1]}),
            ([6, 7], {"kernel_shape": [2, 3], "strides": [2, 2]}),
            ([6, 6], {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1] * 4, "ceil_mode": 1}),
            ([6, 6], {"kernel_shape": [2, 2], "dilations": [2, 1], "pads": [1, 0, 0, 1]}),
            ([5, 5], {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
            ([3, 4, 3], {"kernel_shape": [2, 2, 2], "strides": [1, 2, 1]}),
            ([7, 8], {"kernel_shape": [2, 2], "strides": [3, 2], "pads": [1, 0, 0, 1]}),
        ]:
            shape = [*r.sizes(2), *(size + r.sizes(1, 0)[0] for size in image)]
            yield Case(name, [r(*shape)], given)
            if name == "AveragePool" and "pads" in given:
                yield Case(name, [r(*shape)], {**given, "count_include_pad": 1})
    # EfficientNet's last pool. A filter as large as this window would not fit in memory.
    vast = {"kernel_shape": [2**17] * 2, "strides": [2**17] * 2, "ceil_mode": 1}
    yield Case("AveragePool", [r(2, 3, 3, 2)], vast)
    yield Case("LpPool", [r(2, 2, 5)], {"kernel_shape": [2], "p": 3})
    yield Case("MaxPool", [r(2, 2, 5, 4)], {"kernel_shape": [2, 2], "storage_order": 1}, "y-")
    for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield Case(name, [r(*r.sizes(4))])
    yield Case("GlobalLpPool", [r(*r.sizes(3))], {"p": 3})


def resampling(r):
    n, c, h, w = r.sizes(4, least=3)
    x, scales = r(n, c, h, w), np.float32([1, 1, 1.7, 0.6])
    transforms = "half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"
    for mode in ("nearest", "linear", "cubic"):
        yield Case("Resize", [x, None, scales], {"mode": mode})
        for transform in transforms:
            given = {"mode": mode, "coordinate_transformation_mode": transform, "axes": [3, 2]}
            yield Case("Resize", [x, None, None, Fed(ints(2 * w + 1, h - 1))], given)
    yield Case("Resize", [x, None, Fed(scales)], {"mode": "linear", "antialias": 1})
    given = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    region = np.float32([0, 0, 0.2, -0.1, 1, 1, 0.9, 0.8])
    yield Case(
        "Resize", [x, region, None, ints(n, c, h + 1, w + 2)], {**given, "extrapolation_value": 3.0}
    )
    yield Case("Resize", [x, np.float32([]), np.float32([]), ints(n, c, 7, 2)], opset=11)
    yield Case("Resize", [x, None, scales, ints()], no_peer="it refuses empty sizes")
    yield Case("Resize", [x, scales], opset=10)
    yield Case("Resize", [x, Fed(scales)], opset=10)
    yield Case("Upsample", [x, np.float32([1, 1, 2, 1.5])], {"mode": "linear"}, opset=9)
    yield Case("Upsample", [x], {"scales": [1.0, 1.0, 2.0, 3.0]}, opset=7)
    for mode, padding, aligned in [
        ("linear", "zeros", 0),
        ("linear", "border", 1),
        ("linear", "reflection", 0),
        ("nearest", "zeros", 1),
        ("cubic", "reflection", 1),
        ("cubic", "zeros", 0),
    ]:
        given = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        yield Case("GridSample", [x, r(n, 2, 3, 2) * 0.7], given)
    yield Case("GridSample", [x, r(n, 2, 3, 2) * 0.7], opset=16)
    yield Case("GridSample", [r(n, 2, 3, 2, 4), r(n, 2, 1, 3, 3) * 0.6])
    yield Case("AffineGrid", [r(n, 2, 3), ints(n, c, h, w)], is_rounded=True)


FAMILIES = convolutions, pools, resampling
