"""Convolutions and pools."""

import math

import numpy as np

from tests.differential.case import ORT, REFERENCE
from tests.differential.generators.products import codes, finite, scales
from tests.differential.registry import generates

AUTO_PADS = ["VALID", "SAME_UPPER", "SAME_LOWER"]


def _geometry(draw, rank=None, *, dilated=True, automatic=True):
    """An image, and the attributes of a window that fits it."""
    rank = rank or draw.choice([1, 2, 2, 2, 3])
    kernel = [draw.integer(1, 3) for _ in range(rank)]
    strides = draw.maybe([draw.integer(1, 3) for _ in kernel], 0.7)
    dilations = draw.maybe([draw.integer(1, 2) for _ in kernel], 0.4) if dilated else None
    auto_pad = draw.maybe(draw.choice(AUTO_PADS), 0.3) if automatic else None
    pads = None if auto_pad else draw.maybe([draw.integer(0, k - 1) for k in kernel * 2], 0.7)
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * rank)]
    image = [extent + draw.integer(0, 4) for extent in extents]
    given = {"strides": strides, "dilations": dilations, "auto_pad": auto_pad, "pads": pads}
    return image, {"kernel_shape": kernel, **{k: v for k, v in given.items() if v}}


def _output(image, window):
    rank = len(image)
    pads = np.reshape(window.get("pads", [0] * 2 * rank), (2, rank)).sum(0)
    extents = (np.array(window["kernel_shape"]) - 1) * window.get("dilations", 1) + 1
    return ((image + pads - extents) // window.get("strides", 1) + 1).tolist()


def _conv_shapes(draw, **options):
    image, window = _geometry(draw, **options)
    group, depth = draw.choice([1, 1, 2, 3]), draw.integer(1, 3)
    x = (draw.size(most=2), group * depth, *image)
    w = (group * draw.integer(1, 3), depth, *window["kernel_shape"])
    return x, w, {**window, "group": group}


def _is_same(window):
    return window.get("auto_pad", "").startswith("SAME")


@generates("Conv")
def conv(draw):
    (x, w, window), dtype = _conv_shapes(draw), draw.dtype()
    fault = draw.maybe(draw.choice(["channels", "bias", "kernel", "stride"]), 0.1)
    window["kernel_shape"] = [k + 1 for k in w[2:]] if fault == "kernel" else draw.maybe(w[2:])
    if fault == "stride":
        window["strides"] = [0] * len(w[2:])
    bias = finite(draw, w[0] + (fault == "bias"), dtype)
    return draw.node(
        finite(draw, (x[0], x[1] + (fault == "channels"), *x[2:]), dtype),
        finite(draw, w, dtype),
        bias if fault else draw.maybe(bias),
        **window,
        slack=4,
        invalid=bool(fault),
    )


@generates("ConvInteger")
def conv_integer(draw):
    (x, w, window), left, right = _conv_shapes(draw), draw.dtype(0), draw.dtype(1)
    filters = draw.choice([(), w[:1]])
    case = draw.node(
        codes(draw, x, left),
        codes(draw, w, right),
        draw.maybe(codes(draw, (), left)),
        draw.maybe(codes(draw, filters, right)),
        **window,
    )
    return case.distrust(REFERENCE, "assumes two spatial axes", filters and len(x) != 4)


@generates("QLinearConv")
def qlinear_conv(draw):
    (x, w, window), left, right = _conv_shapes(draw), draw.dtype(0), draw.dtype(3)
    filters = draw.choice([(), w[:1]])
    zeros, zero = np.full(filters, codes(draw, (), right)), codes(draw, (), left)
    case = draw.node(
        *(codes(draw, x, left), scales(draw, (), 1 / 16), codes(draw, (), left)),
        *(codes(draw, w, right), scales(draw, filters, 1 / 16), zeros),
        *(scales(draw, (), 2), zero),
        draw.maybe(codes(draw, w[0], np.int16).astype(np.int32)),
        **window,
    )
    case.distrust(
        REFERENCE, "assumes two spatial axes for scales by filter", filters and len(x) != 4
    )
    return case.distrust(REFERENCE, "rounds after adding the zero point", zero % 2)


@generates("ConvTranspose")
def conv_transpose(draw):
    (x, w, window), dtype = _conv_shapes(draw), draw.dtype()
    strides = window.get("strides", [1] * len(x[2:]))
    extra = draw.maybe([draw.integer(0, stride - 1) for stride in strides])
    extents = (np.array(w[2:]) - 1) * window.get("dilations", 1) + 1
    if draw.chance(0.25) and "pads" not in window:
        full = (np.array(x[2:]) - 1) * strides + extents + (extra or 0)
        window["output_shape"] = [max(int(size) - draw.integer(0, 3), 1) for size in full]
    if "pads" in window:
        window["pads"] = [min(pad, 1) for pad in window["pads"]]
    case = draw.node(
        finite(draw, (x[0], w[0], *x[2:]), dtype),
        finite(draw, w, dtype),
        draw.maybe(finite(draw, x[1], dtype)),
        output_padding=extra,
        **window,
        slack=4,
    )
    case.distrust(REFERENCE, "crops an output_shape at the wrong end", "output_shape" in window)
    short = _is_same(window) and (extents < strides).any()
    case.distrust(ORT, "gives less than size * stride for a short kernel", short)
    return case.distrust(REFERENCE, "mixes up the groups", window["group"] > 1)


@generates("DeformConv")
def deform_conv(draw):
    (x, w, window), dtype = _conv_shapes(draw, rank=2, automatic=False), draw.dtype()
    groups = draw.choice([n for n in (1, 2, 3) if x[1] % n == 0])
    taps, output = groups * math.prod(w[2:]), _output(x[2:], window)
    return draw.node(
        finite(draw, x, dtype),
        finite(draw, w, dtype),
        finite(draw, (x[0], 2 * taps, *output), dtype),
        draw.maybe(finite(draw, w[0], dtype)),
        draw.maybe(finite(draw, (x[0], taps, *output), dtype)),
        offset_group=groups,
        **window,
        slack=10,
    )


@generates("Col2Im")
def col2im(draw):
    image, window = _geometry(draw, draw.integer(2, 3), automatic=False)
    invalid, points = draw.chance(0.05), math.prod(_output(image, window))
    block = window.pop("kernel_shape")
    shape = (draw.size(most=2), draw.integer(1, 2) * math.prod(block), points + invalid)
    x = finite(draw, shape, draw.dtype(where=lambda dtype: dtype.kind != "O"))
    case = draw.node(x, image_shape=image, block_shape=block, **window, slack=4, invalid=invalid)
    return case.distrust(ORT, "misplaces blocks in three dimensions", len(image) == 3)


@generates("CausalConvWithState")
def causal_conv_with_state(draw):
    dtype, batch, channels, k = draw.dtype(), draw.size(False), draw.size(False), draw.size(False)
    dilation = draw.integer(1, 3) if draw.version >= 29 else 1
    return draw.node(
        finite(draw, (batch, channels, draw.size(draw.version >= 29)), dtype),
        finite(draw, (channels, 1, k), dtype),
        draw.maybe(finite(draw, channels, dtype)),
        draw.maybe(finite(draw, (batch, channels, (k - 1) * dilation), dtype)),
        activation=draw.choice([None, "silu", "swish"]),
        dilation=dilation,
        outputs=2,
        slack=4,
    )


def _pool(draw):
    attributes = draw.schema.attributes
    image, window = _geometry(draw, dilated="dilations" in attributes)
    if "ceil_mode" in attributes:
        window["ceil_mode"] = draw.flag()
    return finite(draw, (draw.size(most=2), draw.integer(1, 3), *image), draw.dtype()), window


def _pool_case(draw, x, window, **options):
    case, same = draw.node(x, **window, **options), _is_same(window)
    case.distrust(ORT, "leaves dilations out of SAME padding", same and _is_dilated(window))
    skips = (np.array(window.get("strides", 1)) > window["kernel_shape"]).any()
    for oracle in (ORT, REFERENCE):
        case.distrust(oracle, "crops where SAME padding would be negative", same and skips)
    is_valid = window.get("auto_pad") == "VALID"
    return case.distrust(REFERENCE, "ignores ceil_mode", is_valid and window.get("ceil_mode"))


def _is_dilated(window):
    return max(window.get("dilations", [1])) > 1


@generates("MaxPool")
def max_pool(draw):
    x, window = _pool(draw)
    outputs = draw.integer(1, len(draw.schema.outputs))
    case = _pool_case(draw, x, window, storage_order=draw.flag(), outputs=outputs, slack=0)
    case.distrust(REFERENCE, "misplaces SAME_LOWER padding", window.get("auto_pad") == "SAME_LOWER")
    case.distrust(REFERENCE, "numbers the indices within each plane", outputs == 2)
    return case.distrust(
        REFERENCE,
        "ignores pads with unit strides",
        "pads" in window and max(window.get("strides", [1])) == 1,
    )


@generates("AveragePool")
def average_pool(draw):
    x, window = _pool(draw)
    included, overhangs = draw.flag(), window.get("ceil_mode")
    case = _pool_case(draw, x, window, count_include_pad=included)
    counted = overhangs and included and _is_dilated(window)
    case.distrust(ORT, "fails the standard's case for a dilated overhang", counted)
    return case.distrust(REFERENCE, "centres and counts the overhang", overhangs)


@generates("LpPool")
def lp_pool(draw):
    x, window = _pool(draw)
    case = _pool_case(draw, x, window, p=draw.choice([None, 1, 3]))
    return case.distrust(REFERENCE, "centres the overhang", window.get("ceil_mode"))


@generates("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(draw):
    x = finite(draw, (draw.size(), *draw.shape(2, 4, empty=False)), draw.dtype())
    return draw.node(x, **({"p": draw.choice([None, 1, 3])} if "Lp" in draw.op_type else {}))


@generates("MaxUnpool")
def max_unpool(draw):
    image, window = _geometry(draw, dilated=False, automatic=False)
    rank = len(image)
    pads = np.reshape(window.get("pads", [0] * 2 * rank), (2, rank)).sum(0)
    sizes = (np.array(image) - 1) * window.get("strides", 1) + window["kernel_shape"] - pads
    x = finite(draw, (draw.integer(1, 2), 2, *image), draw.dtype())
    explicit = draw.chance(0.4) or math.prod(sizes) < math.prod(image)
    shape = [*x.shape[:2], *((np.maximum(sizes, image) + 1) if explicit else sizes).tolist()]
    indices = draw.random.permutation(math.prod(shape))[: x.size].reshape(x.shape)
    invalid = draw.chance(0.1)
    if invalid:
        indices.flat[0] = draw.choice([-1, math.prod(shape)])
    given = shape if explicit else None
    return draw.node(x, indices, output_shape=given, **window, slack=0, invalid=invalid)
