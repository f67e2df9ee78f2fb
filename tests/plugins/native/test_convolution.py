import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.native.support import (
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    session,
)


def any_size(x):
    """Its batch and spatial axes are free."""
    return x.dtype, [None, x.shape[1], *[None] * (x.ndim - 2)]


def in_float64(nodes, feed, constants, **options):
    feed, constants = (
        {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in given.items()}
        for given in (feed, constants)
    )
    model = make_model(nodes, feed, None, constants, **options)
    return open_session(model, [NUMPY]).run(None, feed)[0]


def assert_convolution(y, nodes, x, constants):
    """Within a few roundings of the terms' magnitudes."""
    expected = in_float64(nodes, {"x": x}, constants)
    magnitudes = in_float64(nodes, {"x": abs(x)}, {k: abs(v) for k, v in constants.items()})
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    assert (abs(y - expected) <= 8 * np.finfo(y.dtype).eps * magnitudes).all()


def layer(op_type, filters, attributes, dtype=np.float32):
    channels = filters[0] if op_type == "Conv" else filters[1] * attributes.get("group", 1)
    constants = {"w": random(*filters, dtype=dtype), "b": random(channels, dtype=dtype)}
    return [make_node(op_type, ["x", "w", "b"], ["y"], **attributes)], constants


LAYERS = {
    "first": ("Conv", (2, 3, 21, 18), (17, 3, 7, 7), {"strides": [2, 2], "pads": [3, 2, 1, 3]}),
    "deep": ("Conv", (2, 70, 9, 11), (81, 70, 3, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    "winograd": ("Conv", (2, 37, 13, 19), (83, 37, 3, 3), {"pads": [1, 2, 1, 0]}),
    "atrous": ("Conv", (2, 16, 21, 35), (9, 16, 3, 3), {"dilations": [2, 4], "pads": [2, 4, 2, 4]}),
    "mostly padding": (
        "Conv",
        (2, 40, 9, 20),
        (24, 40, 3, 3),
        {"dilations": [7, 7], "pads": [7] * 4},
    ),
    "volume": ("Conv", (2, 101, 3, 4, 5), (9, 101, 3, 3, 3), {"pads": [1] * 6}),
    "narrow groups": ("Conv", (2, 80, 9, 11), (100, 4, 3, 3), {"group": 20, "pads": [1] * 4}),
    "square groups": ("Conv", (2, 20, 9, 11), (20, 4, 3, 3), {"group": 5, "pads": [1] * 4}),
    "wide": ("Conv", (2, 8, 15, 17), (600, 8, 1, 1), {}),
    "halving": ("Conv", (2, 264, 4, 141), (264, 1, 3, 3), {"group": 264, "strides": [2, 2]}),
    "pointwise": ("Conv", (2, 19, 9, 11), (70, 19, 1, 1), {}),
    "dilated": ("Conv", (2, 60, 170), (5, 60, 5), {"dilations": [3], "pads": [6, 0]}),
    "grouped": ("Conv", (2, 6, 4, 5, 6), (57, 2, 2, 3, 2), {"group": 3, "pads": [1] * 6}),
    "depthwise": ("Conv", (2, 119, 9, 11), (119, 1, 3, 5), {"group": 119, "pads": [1, 2, 0, 7]}),
    "multiplied": ("Conv", (2, 5, 19), (15, 1, 3), {"group": 5, "strides": [2], "dilations": [2]}),
    "upsampling": ("ConvTranspose", (2, 9, 30), (9, 20, 7), {"strides": [3], "pads": [2, 1]}),
    "phases": (
        "ConvTranspose",
        (2, 9, 7, 19),
        (9, 27, 4, 6),
        {"strides": [2, 3], "pads": [1, 4, 2, 0], "output_padding": [1, 2]},
    ),
    "spread": (
        "ConvTranspose",
        (2, 4, 5, 6),
        (4, 3, 3, 2),
        {"group": 2, "strides": [2, 4], "dilations": [3, 2], "output_padding": [1, 3]},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_image_has_the_same_bits_in_any_batch_and_with_fed_filters(name):
    op_type, shape, filters, attributes = LAYERS[name]
    x, (nodes, constants) = random(*shape), layer(op_type, filters, attributes)
    opened = session(make_model(nodes, {"x": any_size(x)}, None, constants))
    (y,) = opened.run(None, {"x": x})
    assert_convolution(y, nodes, x, constants)
    assert_same_bits(opened.run(None, {"x": x[1:]}), [y[1:]])
    assert_same_bits(opened.run(None, {"x": x[:0]}), [y[:0]])
    feed = {"x": x, **constants}
    (fed,) = run(make_model(nodes, feed), feed)
    if name in ("volume", "phases"):  # These fed filters are not transformed.
        assert_convolution(fed, nodes, x, constants)
    else:
        assert_same_bits([fed], [y])


@pytest.mark.parametrize("name", ["deep", "depthwise", "winograd", "narrow groups"])
def test_tilings_and_threads_change_no_bits(name):
    op_type, shape, filters, attributes = LAYERS[name]
    x, (nodes, constants) = random(*shape), layer(op_type, filters, attributes)
    (y,) = run_every_way(make_model(nodes, {"x": x}, None, constants), {"x": x})
    assert_convolution(y, nodes, x, constants)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("deep", np.float16),
        ("depthwise", np.float16),
        ("winograd", np.float16),
        ("grouped", np.float64),
    ],
)
def test_other_floats(name, dtype):
    op_type, shape, filters, attributes = LAYERS[name]
    x, (nodes, constants) = random(*shape, dtype=dtype), layer(op_type, filters, attributes, dtype)
    (y,) = run(make_model(nodes, {"x": x}, None, constants), {"x": x})
    assert_convolution(y, nodes, x, constants)


@pytest.mark.parametrize(
    "name", ["first", "depthwise", "upsampling", "phases", "winograd", "atrous", "volume"]
)
def test_an_infinity_reaches_only_its_own_windows(name):
    op_type, shape, filters, attributes = LAYERS[name]
    x, (nodes, constants) = random(*shape), layer(op_type, filters, attributes)
    x.flat[x.size // 3] = np.inf
    (y,) = run(make_model(nodes, {"x": any_size(x)}, None, constants), {"x": x})
    expected = in_float64(nodes, {"x": x}, constants)
    assert np.isinf(expected).any()
    np.testing.assert_allclose(y, expected, atol=1e-4)


def test_an_infinite_weight_meets_the_zeros_of_the_padding():
    op_type, shape, filters, attributes = LAYERS["mostly padding"]
    x, (nodes, constants) = random(*shape), layer(op_type, filters, attributes)
    constants["w"][1, 0, 0, 0] = np.inf
    (y,) = run(make_model(nodes, {"x": x}, None, constants), {"x": x})
    assert np.isnan(y[:, 1, :7]).all()
    assert np.isinf(y[:, 1, 7:, 7:]).all()


@pytest.mark.parametrize("outlier", [np.nan, 1e9, 3e38])
def test_winograd_keeps_an_outlier_within_its_windows_and_does_not_overflow(outlier):
    x, constants = random(1, 16, 8, 8), {"w": random(8, 16, 3, 3) / 16}
    nodes = [make_node("Conv", ["x", "w"], ["y"])]
    opened = session(make_model(nodes, {"x": x}, None, constants))
    (plain,) = opened.run(None, {"x": x})
    x[0, 0, 3, 3:5] = outlier
    (y,) = opened.run(None, {"x": x})
    expected = in_float64(nodes, {"x": x}, constants)
    np.testing.assert_allclose(y, expected, atol=1e-5 * np.nan_to_num(outlier, nan=1))
    y[..., 1:4, 1:5] = plain[..., 1:4, 1:5]
    assert_same_bits([y], [plain])


def test_winograd_reads_fed_filters_through_a_mirrored_view():
    x, w = random(1, 270, 5, 6), random(270, 70, 3, 3) / 16
    x[0, 0, 3, 3] = np.inf
    conv = make_node("Conv", ["x", "w"], ["y"])
    mirrored = np.ascontiguousarray(w.swapaxes(0, 1)[..., ::-1, ::-1])
    expected = run(make_model([conv], {"x": x}, None, {"w": mirrored}), {"x": x})
    nodes = [
        make_node("Slice", ["fed", "back", "start", "axes", "back"], ["flipped"]),
        make_node("Transpose", ["flipped"], ["w"], perm=[1, 0, 2, 3]),
        conv,
    ]
    feed, bounds = {"x": x, "fed": w}, {"back": [-1, -1], "start": [-9, -9], "axes": [2, 3]}
    assert_same_bits(run_every_way(make_model(nodes, feed, None, bounds), feed), expected)
    np.testing.assert_allclose(
        expected[0], in_float64([conv], {"x": x}, {"w": mirrored}), atol=1e-4
    )


@pytest.mark.parametrize("name", ["deep", "depthwise"])
@pytest.mark.parametrize("fill", [0, 2])
def test_a_pad_before_it_adds_to_its_own(name, fill):
    op_type, shape, filters, attributes = LAYERS[name]
    x, (nodes, constants) = random(*shape), layer(op_type, filters, attributes)
    nodes[0].input[0] = "padded"
    nodes.insert(0, make_node("Pad", ["x", "pads", "fill"], ["padded"]))
    constants |= {"pads": np.array([0, 0, 1, 0, 0, 0, 2, 3]), "fill": np.float32(fill)}
    (y,) = run(make_model(nodes, {"x": any_size(x)}, None, constants), {"x": x})
    assert_convolution(y, nodes, x, constants)


def test_a_block_of_layers_fuses_and_keeps_its_layout():
    constants = {"w": random(24, 3, 3, 3), "d": random(24, 1, 3, 3), "p": random(8, 48, 1, 1)}
    constants |= {"b": random(24), "v": abs(random(24)), "pads": np.array([0, 0, 1, 0, 0, 0, 0, 2])}
    nodes = [
        make_node("Conv", ["x", "w", "b"], ["first"], pads=[1] * 4),
        make_node("BatchNormalization", ["first", "b", "b", "b", "v"], ["normal"]),
        make_node("Relu", ["normal"], ["active"]),
        make_node("Conv", ["active", "d"], ["deep"], group=24, pads=[1] * 4),
        make_node("Add", ["deep", "active"], ["sum"]),
        make_node("GlobalAveragePool", ["sum"], ["mean"]),
        make_node("Sigmoid", ["mean"], ["gate"]),
        make_node("Mul", ["sum", "gate"], ["gated"]),
        make_node("Concat", ["gated", "active"], ["both"], axis=1),
        make_node("Pad", ["both", "pads"], ["padded"]),
        make_node("Conv", ["padded", "p"], ["y"]),
    ]
    x = random(2, 3, 9, 7)
    opened = session(make_model(nodes, {"x": any_size(x)}, None, constants))
    (y,) = opened.run(None, {"x": x})
    expected = in_float64(nodes, {"x": x}, constants)
    np.testing.assert_allclose(y, expected, atol=1e-5 * abs(expected).max())
    (note,) = opened.explain().partitions[0].notes
    assert "2 image operators with an elementwise epilogue" in note


@pytest.mark.parametrize(
    "reader",
    [
        make_node("Flatten", ["image"], ["y"]),
        make_node("Add", ["image", "row"], ["y"]),
        make_node("MatMul", ["image", "row"], ["y"]),
        make_node("Concat", ["image", "image"], ["y"], axis=3),
        make_node("GlobalMaxPool", ["image"], ["y"]),
    ],
    ids=lambda node: node.op_type,
)
def test_other_operators_read_a_channels_last_image(reader):
    x, constants = random(2, 3, 5, 4), {"w": random(4, 3, 1, 1), "row": random(4)}
    nodes = [make_node("Conv", ["x", "w"], ["image"]), reader]
    (y,) = run(make_model(nodes, {"x": x}, None, constants), {"x": x})
    np.testing.assert_allclose(y, in_float64(nodes, {"x": x}, constants), atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "numbers", "function"),
    [("Relu", None, lambda y: y.clip(0)), ("Clip", [-1.0, 2.0], lambda y: y.clip(-1, 2))],
)
def test_fused_conv_adds_before_it_activates(activation, numbers, function):
    nodes, constants = layer("Conv", (5, 3, 3, 3), {})
    feed = {"x": random(2, 3, 6, 7), "z": random(2, 5, 4, 5)}
    given = {"activation": activation, "activation_params": numbers}
    fused = make_node("FusedConv", ["x", "w", "b", "z"], ["y"], domain="com.microsoft", **given)
    model = make_model([fused], feed, {"y": feed["z"]}, constants, domains={"com.microsoft": 1})
    expected = function(in_float64(nodes, {"x": feed["x"]}, constants) + feed["z"])
    np.testing.assert_allclose(run(model, feed)[0], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 4, 5, 5), (1, 3, 2, 5)])
def test_an_image_that_does_not_fit_is_declined(shape):
    nodes, constants = layer("Conv", (5, 3, 3, 3), {})
    opened = session(make_model(nodes, {"x": (np.float32, [None] * 4)}, None, constants))
    with pytest.raises(Exception, match="does not fit"):
        opened.run(None, {"x": random(*shape)})
