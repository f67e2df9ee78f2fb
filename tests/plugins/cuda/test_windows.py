"""Convolution through cuDNN and through the plain kernel, and pooling."""

import pytest
from onnx.helper import make_node

from ortcore.errors import FallbackWarning
from ortcore.testing import make_model, run_model
from tests.plugins.cuda.support import (
    BF16,
    F16,
    F32,
    F64,
    NUMPY,
    TOLERANCES,
    assert_launched,
    assert_near,
    launches,
    random,
    run,
    session_for,
)

pytestmark = pytest.mark.usefixtures("gpu")
ROUTES = pytest.mark.parametrize(
    "options", [{}, {"prefer_nhwc": True}, {"enable_cudnn": False}], ids=["NCHW", "NHWC", "plain"]
)


def check(y, nodes, feed, constants=None):
    """Against the NumPy provider in float64. Winograd's algorithm loses a few more bits."""
    dtype = feed["x"].dtype
    feed, constants = ({k: v.astype(F64) for k, v in (d or {}).items()} for d in (feed, constants))
    (exact,) = run_model(make_model(nodes, feed, None, constants, opset=22), feed, [NUMPY])
    assert_near(y, exact, dtype, max(TOLERANCES[dtype], 2e-5 if dtype == F32 else 0))


@ROUTES
@pytest.mark.parametrize(
    ("dtype", "image", "kernel", "attributes"),
    [
        (F32, (2, 3, 9, 7), (5, 3, 3, 2), {"pads": [1, 1, 1, 1], "strides": [2, 1]}),
        (F32, (1, 6, 8, 7), (4, 3, 3, 3), {"group": 2, "dilations": [2, 1], "pads": [0, 2, 1, 0]}),
        (F32, (2, 4, 6, 6), (4, 1, 2, 2), {"group": 4, "auto_pad": "SAME_LOWER"}),
        (F32, (2, 3, 11), (4, 3, 3), {"strides": [2], "pads": [1, 1]}),
        (F32, (1, 2, 4, 5, 3), (3, 2, 2, 3, 1), {"pads": [1, 1, 0, 1, 1, 0]}),
        (F32, (0, 2, 4, 4), (3, 2, 1, 1), {}),
        *[(dtype, (2, 8, 5, 7), (8, 8, 3, 3), {"pads": [1] * 4}) for dtype in (F16, BF16, F64)],
    ],
    ids=str,
)
def test_convolution(options, dtype, image, kernel, attributes):
    feed = {"x": random(*image, dtype=dtype)}
    constants = {"w": random(*kernel, dtype=dtype), "b": random(kernel[0], dtype=dtype)}
    nodes = [make_node("Conv", ["x", "w", "b"], ["y"], **attributes)]
    check(run(nodes, feed, None, constants, **options)[0], nodes, feed, constants)


@ROUTES
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "counting the padding"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 9, 7), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        (
            (2, 3, 8, 7),
            {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1},
        ),
        ((1, 2, 9, 8), {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [0, 1, 1, 0]}),
        ((2, 3, 11), {"kernel_shape": [4], "strides": [3]}),
        ((1, 2, 4, 5, 3), {"kernel_shape": [2, 3, 1]}),
    ],
    ids=str,
)
def test_pooling(options, op_type, shape, attributes):
    if not op_type.endswith("Pool"):
        op_type, attributes = "AveragePool", {**attributes, "count_include_pad": 1}
    # The convolution gives the pool the layout that is under test.
    feed, constants = {"x": random(*shape)}, {"w": random(4, shape[1], *[1] * (len(shape) - 2))}
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node(op_type, ["c"], ["y"], **attributes)]
    check(run(nodes, feed, None, constants, **options)[0], nodes, feed, constants)


BLOCK = [
    make_node("Conv", ["x", "w", "b"], ["first"], pads=[1] * 4),
    make_node("Relu", ["first"], ["hidden"]),
    make_node("Conv", ["hidden", "w", "b"], ["second"], pads=[1] * 4),
    make_node("Add", ["hidden", "second"], ["sum"]),
    make_node("Relu", ["sum"], ["y"]),
]
FEED, CONSTANTS = {"x": random(2, 8, 5, 6)}, {"w": random(8, 8, 3, 3) / 8, "b": random(8)}
DIRECT = {"conv (cuDNN)": 2, "elementwise": 2}
WINOGRAD = {"conv (cuDNN, Winograd)": 2, "elementwise": 2}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, DIRECT),
        ({"cudnn_conv_algo_search": "HEURISTIC"}, WINOGRAD),
        ({"cudnn_conv_algo_search": "EXHAUSTIVE"}, WINOGRAD),
        # The layout changes once on the way in, and on the way out within the last chain.
        ({"prefer_nhwc": True}, {**DIRECT, "elementwise": 3}),
    ],
    ids=str,
)
def test_a_residual_block(gpu, options, expected):
    check(run(BLOCK, FEED, None, CONSTANTS, **options)[0], BLOCK, FEED, CONSTANTS)
    assert_launched(gpu, expected)


def test_without_a_search_the_direct_algorithms_remain(machine):
    failing = ["cudnnFindConvolutionForwardAlgorithmEx", "cudnnGetConvolutionForwardAlgorithm_v7"]
    machine.failing.update(dict.fromkeys(failing, lambda *arguments: "NOT_SUPPORTED"))
    (y,) = run(BLOCK, FEED, None, CONSTANTS, cudnn_conv_algo_search="EXHAUSTIVE")
    check(y, BLOCK, FEED, CONSTANTS)
    assert launches(machine) == DIRECT


def test_an_algorithm_that_cudnn_turns_down_is_replaced_with_a_warning(machine):
    machine.failing["cudnnConvolutionForward"] = lambda *given: given[7] == 1 and "NOT_SUPPORTED"
    with pytest.warns(FallbackWarning, match="turned down its algorithm 1"):
        check(run(BLOCK, FEED, None, CONSTANTS)[0], BLOCK, FEED, CONSTANTS)
    assert launches(machine) == DIRECT


@pytest.mark.parametrize(
    "failing", ["cudnnConvolutionForward", "cudnnSetTensorNdDescriptor", "cudnnCreate"]
)
def test_what_cudnn_turns_down_goes_to_the_plain_kernel(machine, failing):
    machine.failing[failing] = lambda *arguments: "NOT_SUPPORTED"
    session = session_for(BLOCK, FEED, None, CONSTANTS)
    with pytest.warns(FallbackWarning) as caught:
        session.run(None, FEED)
    assert "cuDNN cannot compute a float32 convolution" in str(caught[-1].message)
    machine.counts()
    check(session.run(None, FEED)[0], BLOCK, FEED, CONSTANTS)
    assert launches(machine) == {"convolve": 2, "elementwise": 2}
