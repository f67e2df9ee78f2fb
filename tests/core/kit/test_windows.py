"""Windows beside ONNX's shape inference, and beside counting."""

import numpy as np
import pytest
from onnx import TensorProto, helper, shape_inference

from ortcore.plugin import Unsupported, Window


def inferred(op_type, image, kernel, **attributes):
    shapes = {"x": [1, 1, *image]} | ({"w": [1, 1, *kernel]} if "Conv" in op_type else {})
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]
    node = helper.make_node(op_type, list(shapes), ["y"], kernel_shape=kernel, **attributes)
    graph = helper.make_graph([node], "", inputs, [helper.make_empty_tensor_value_info("y")])
    (y,) = shape_inference.infer_shapes(helper.make_model(graph), strict_mode=True).graph.output
    return tuple(dim.dim_value for dim in y.type.tensor_type.shape.dim[2:])


def random_windows(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        rank = rng.integers(1, 4)
        image, kernel = rng.integers(9, 15, rank).tolist(), rng.integers(1, 5, rank).tolist()
        given = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
        given["auto_pad"] = str(rng.choice(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
        if given["auto_pad"] == "NOTSET":
            given["pads"] = rng.integers(0, 3, 2 * rank).tolist()
        yield rng, image, kernel, given


def test_the_output_has_the_size_that_onnx_infers():
    for rng, image, kernel, given in random_windows(0):
        ceil_mode = int(rng.integers(2))
        expected = inferred("MaxPool", image, kernel, ceil_mode=ceil_mode, **given)
        assert Window.of(image, kernel, **given).over(image, ceil_mode).output == expected


def test_a_transposed_window_covers_the_result_and_its_pads():
    for rng, lengths, kernel, given in random_windows(1):
        if given["auto_pad"].startswith("SAME"):
            expected = tuple(np.multiply(lengths, given["strides"]))
        else:
            given["output_padding"] = rng.integers(given["strides"]).tolist()
            expected = inferred("ConvTranspose", lengths, kernel, **given)
        window = Window.transposed(lengths, kernel, **given)
        assert (window.image, window.output) == (expected, tuple(lengths))
        assert window.reach(lengths) == tuple(np.sum([expected, window.before, window.after], 0))
        dynamic = Window.transposed([None] * len(lengths), kernel, **given)
        assert (dynamic.pads, dynamic.mode, dynamic.image) == (window.pads, "explicit", ())


@pytest.mark.parametrize(
    ("given", "pads"),
    [
        # Three windows of 3, two apart, cover 7.
        ({"output_shape": [4]}, (2, 1)),
        ({"output_shape": [1, 1, 4], "auto_pad": "SAME_UPPER"}, (1, 2)),
        ({"output_shape": [9]}, (0, -2)),
        ({"output_padding": [1], "pads": [1, 0]}, (1, -1)),
    ],
)
def test_what_a_transposed_window_crops(given, pads):
    assert Window.transposed([3], [3], strides=[2], **given).pads == [pads]


def test_same_padding_waits_for_a_size_only_if_it_depends_on_it():
    assert Window.of([None], [4], "SAME_UPPER").pads == [(1, 2)]
    assert Window.of([None], [4], "SAME_LOWER").pads == [(2, 1)]
    assert Window.of([None], [4], "SAME_LOWER", strides=[2]).mode == "same_lower"


def test_added_axes_have_size_one():
    line = Window.of([9], [3], pads=[1, 2], strides=[2]).over([9])
    plane = Window.of([1, 9], [1, 3], pads=[0, 1, 0, 2], strides=[1, 2]).over([1, 9])
    assert line.with_rank(2) == plane == plane.with_rank(1)
    assert plane.unpadded().pads == [(0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Window.of([4], [2], "SAME"), "auto_pad"),
        (lambda: Window.of([4], [2, 2]), "does not fit 1 axes"),
        (lambda: Window.of([4], [None]), "kernel_shape"),
        (lambda: Window.of([4], [2], pads=[1]), "pads"),
        (lambda: Window.of([4], [2], strides=[0]), "strides"),
        (lambda: Window.of([4], [5]).over([4]), "does not fit spatial axis 0"),
        (lambda: Window.transposed([None], [2], output_shape=[4]), "fixed size"),
        (lambda: Window.transposed([2], [2], pads=[2, 2]), "exceed"),
    ],
)
def test_bad_attributes_fail_a_kernel_and_refuse_a_translation(make, message):
    with pytest.raises(ValueError, match=message) as caught:
        make()
    assert isinstance(caught.value, Unsupported)
