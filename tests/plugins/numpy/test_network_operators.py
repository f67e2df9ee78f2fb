"""What the generated cases are too small to reach, or have no trustworthy oracle for."""

import io
import itertools

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from ortcore.testing import assert_close, make_model, run_model
from ortcore_numpy.kernels import convolution
from tests.plugins.numpy.one_node import NUMPY, run


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def one_node(op_type, inputs, opset=21, **attributes):
    """The first input is fed and the others are weights. The shape is the loader's answer."""
    named = {f"x{n}": value for n, value in enumerate(inputs) if value is not None}
    names = [f"x{n}" if f"x{n}" in named else "" for n in range(len(inputs))]
    nodes = [make_node(op_type, names, ["y"], **attributes), make_node("Shape", ["y"], ["shape"])]
    feed = {"x0": named.pop("x0")}
    return make_model(nodes, feed, ["y", "shape"], named, opset=opset), feed


def assert_like_onnxruntime(op_type, *inputs, **attributes):
    model, feed = one_node(op_type, inputs, **attributes)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], feed)
    assert_close(run_model(model, feed, [NUMPY]), [expected, np.array(expected.shape)], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("block", "group"), list(itertools.product([1, 300, 2000, 9000], [1, 2, 4]))
)
def test_conv_is_the_same_in_blocks_of_any_size(monkeypatch, block, group):
    monkeypatch.setattr(convolution, "_BLOCK", block)
    monkeypatch.setattr(convolution, "_GROUPED_BLOCK", block)
    x, w = normal(3, 4, 9, 7), normal(4, 4 // group, 3, 2, seed=1)
    assert_like_onnxruntime("Conv", x, w, group=group, pads=[1, 0, 2, 1], dilations=[1, 2])


def test_depthwise_conv_keeps_a_nan_within_its_windows():
    x = np.ones((1, 2, 4, 4), np.float32)
    x[0, 0, 1, 0] = np.nan
    y = run("Conv", x, np.ones((2, 1, 2, 2), np.float32), group=2)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pools_with_long_windows(op_type):
    window = {"kernel_shape": [20, 17], "strides": [9, 5], "dilations": [1, 2], "ceil_mode": 1}
    assert_like_onnxruntime(op_type, normal(2, 2, 50, 44), **window, pads=[3, 0, 1, 2])


def test_an_undilated_average_leaves_out_the_overhang_of_ceil_mode():
    x = np.float32([[[2, 4, 6]]])
    y = run("AveragePool", x, kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1)
    assert y.tolist() == [[[3, 6]]]


def test_auto_pad_overrules_pads():
    window = {"kernel_shape": [3], "auto_pad": "SAME_UPPER", "pads": [0, 0]}
    y, shape = run_model(*one_node("MaxPool", [np.float32([[[1, 2, 3]]])], **window), [NUMPY])
    assert (y.tolist(), shape.tolist()) == ([[[2, 3, 3]]], [1, 1, 3])


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [0, 1, 0, 0, 2, 0]),
        ({"output_shape": [6]}, [1, 0, 0, 2, 0, 0]),
        ({"output_shape": [1], "auto_pad": "SAME_UPPER"}, [0]),
    ],
)
def test_conv_transpose_with_a_kernel_shorter_than_its_stride(attributes, expected):
    inputs = [np.float32([[[1, 2]]]), np.float32([[[1]]])]
    y, shape = run_model(*one_node("ConvTranspose", inputs, strides=[3], **attributes), [NUMPY])
    assert (y.tolist(), shape.tolist()) == ([[expected]], [1, 1, len(expected)])


def test_deform_conv_in_three_dimensions_with_whole_offsets_is_a_shifted_conv():
    x, w = normal(1, 2, 4, 4, 4), normal(3, 2, 2, 2, 2, seed=1)
    offset = np.zeros((1, 8, 3, 3, 3, 3), np.float32)
    offset[:, :, 1] = 1
    shifted = np.pad(x[:, :, :, 1:], [(0, 0), (0, 0), (0, 0), (0, 1), (0, 0)])
    found = run("DeformConv", x, w, offset.reshape(1, 24, 3, 3, 3))
    assert_close(found, run("Conv", shifted, w), 1e-5, 1e-5)


@pytest.mark.parametrize("depth", [3001, 40001])
def test_integer_sums_are_exact_and_wrap_in_32_bits(depth):
    x = np.full((1, depth, 1), 255, np.uint8)
    expected = (255 * 255 * depth + 2**31) % 2**32 - 2**31
    assert run("ConvInteger", x, x).item() == expected
    assert run("MatMulInteger", x[..., 0], x[0]).item() == expected


def test_qlinear_matmul_in_float8_saturates():
    def float8(values):
        return np.array(values, ml_dtypes.float8_e4m3fn)

    one, zero = np.float32(1), float8(0)
    a, b = float8([[0.5, 0.25], [400, 400]]), float8([[1], [4]])
    assert run("QLinearMatMul", a, one, zero, b, one, zero, one, zero).tolist() == [[1.5], [448]]


@pytest.mark.parametrize("limit", [5, 70, 10_000])
def test_suppression_among_many_boxes(limit):
    boxes, scores = abs(normal(2, 700, 4)), normal(2, 2, 700, seed=1)
    assert_like_onnxruntime(
        "NonMaxSuppression", boxes, scores, np.array([limit]), np.float32([0.3])
    )


def test_resize_multiplies_sizes_by_scales_in_float32():
    assert_like_onnxruntime("Resize", normal(1, 1, 10, 10), None, np.float32([1, 1, 0.7, 0.9]))


def test_resize_rounds_and_saturates_integers():
    x, scales = np.uint8([0, 0, 255, 255]), np.float32([2])
    exact = run("Resize", x.astype(np.float64), None, scales, mode="cubic")
    assert exact.min() < -1 and exact.max() > 256
    expected = exact.round().clip(0, 255).astype(np.uint8)
    assert_close(run("Resize", x, None, scales, mode="cubic"), expected)


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0]), ("border", [3, 5])])
def test_grid_sample_at_infinity(padding, expected):
    grid = np.float32([[[-np.inf], [np.inf]]])
    assert run("GridSample", np.float32([[[3, 5]]]), grid, padding_mode=padding).tolist() == [
        [expected]
    ]


def test_grid_sample_rounds_a_tie_before_it_reflects():
    """The points lie at -1.5 and 4.5, and round to -2 and 4. Both oracles give this answer."""
    x, grid = np.float32([[[0, 1, 2, 3]]]), np.float32([[[-1.5], [1.5]]])
    y = run("GridSample", x, grid, mode="nearest", padding_mode="reflection")
    assert y.tolist() == [[[1, 3]]]


def test_batch_first_layout_with_lengths_is_a_transposition():
    x, h = normal(4, 3, 2), normal(2, 3, 5)
    shared = normal(2, 20, 2, seed=1), normal(2, 20, 5, seed=2), None, np.int32([4, 1, 2])
    options = {"outputs": 3, "direction": "bidirectional"}
    y, *states = run("LSTM", x, *shared, h, **options)
    found = run("LSTM", x.swapaxes(0, 1), *shared, h.swapaxes(0, 1), layout=1, **options)
    assert_close(found, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


def test_float16_softmax_survives_a_sum_beyond_float16():
    y = run("Softmax", np.zeros(2**17, np.float16))
    assert set(y.tolist()) == {2.0**-17}


def test_group_normalization_18_has_a_scale_for_each_group():
    x, scale, bias = np.float32([[1, 3, 10, 30]]), np.float32([2, 3]), np.float32([0, 1])
    y = run("GroupNormalization", x, scale, bias, num_groups=2, epsilon=0.0, opset=18)
    assert y.tolist() == [[-2, 2, -2, 4]]


def test_old_batch_normalization_trains_when_it_has_more_outputs():
    one, zero = np.float32([1]), np.float32([0])
    x, options = np.float32([[2], [6]]), {"epsilon": 0.0, "momentum": 0.5, "opset": 9}
    found = run("BatchNormalization", x, one, zero, zero, one, outputs=5, **options)
    assert [y.ravel().tolist() for y in found] == [[-1, 1], [2], [2.5], [4], [4]]


def test_image_decoder_scales_16_bit_samples_and_gives_nothing_for_other_data():
    image = pytest.importorskip("PIL.Image", reason="ImageDecoder needs Pillow")

    def decoded(pixels, kind, length=None):
        stream = io.BytesIO()
        image.fromarray(pixels).save(stream, kind)
        data = np.frombuffer(stream.getvalue()[:length], np.uint8)
        return run("ImageDecoder", data, pixel_format="Grayscale")

    assert decoded(np.uint16([[0, 0x8000, 0xFFFF]]), "PNG").ravel().tolist() == [0, 128, 255]
    assert decoded(np.uint8([[1, 2]]), "PNG", 40).size == 0
    assert decoded(np.uint8([[1, 2]]), "GIF").size == 0


@pytest.mark.parametrize(("opset", "expected"), [(23, 4), (24, 2)])
def test_a_mask_of_one_key_broadcasts_until_masks_are_padded(opset, expected):
    q, k, v = np.zeros((1, 1, 1, 1)), np.zeros((1, 1, 2, 1)), np.reshape([2.0, 6.0], (1, 1, 2, 1))
    assert run("Attention", q, k, v, np.array([[True]]), opset=opset).item() == expected


def test_same_padding_is_never_negative():
    x = np.float32([[[1, 2, 3]]])
    assert run("MaxPool", x, kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER").item() == 1
