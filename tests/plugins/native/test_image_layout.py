"""Operators that have a path of their own for the channels-last result of a convolution."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.support import assert_same_bits, random, session
from tests.plugins.native.test_convolution import any_size, in_float64

CONSTANTS = {
    "w": random(12, 5, 1, 1),
    "by_channel": random(12),
    "by_group": random(3),
    "grouped": np.array([0, 3, -1]),
    "halves": np.array([0, 2, 6, 6, 8]),
    "whole": np.array([0, 12, 6, 8]),
    "sides": np.array([6, 8]),
    "channels": np.array([1]),
}


def node(op_type, inputs, output="y", **attributes):
    return make_node(op_type, inputs.split(), [output], **attributes)


READERS = {
    "instance norm": [node("InstanceNormalization", "image by_channel by_channel")],
    "group norm": [node("GroupNormalization", "image by_channel by_channel", num_groups=3)],
    "exported group norm": [
        node("Reshape", "image grouped", "groups"),
        node("InstanceNormalization", "groups by_group by_group", "normal"),
        node("Shape", "image", "shape"),
        node("Reshape", "normal shape"),
    ],
    "group norm left in groups": [
        node("Reshape", "image grouped", "groups"),
        node("InstanceNormalization", "groups by_group by_group"),
    ],
    "channel shuffle": [
        node("Reshape", "image halves", "split"),
        node("Transpose", "split", "turned", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "turned whole", "shuffled"),
        node("GlobalMaxPool", "shuffled"),
    ],
    "channels last for the caller": [node("Transpose", "image", perm=[0, 2, 3, 1])],
    "channel mean": [node("ReduceMean", "image channels")],
    "pixel shuffle": [node("DepthToSpace", "image", blocksize=2, mode="CRD")],
    "depth to space": [node("DepthToSpace", "image", blocksize=2)],
    "space to depth": [node("SpaceToDepth", "image", blocksize=2)],
    "pooled and resized into a concat": [
        node("MaxPool", "image", "same", kernel_shape=[3, 3], pads=[1] * 4),
        node("AveragePool", "image", "half", kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Resize", ["half", "", "", "sides"], ["resized"], axes=[2, 3]),
        node("Concat", "same resized image", "joined", axis=1),
        node("Neg", "joined"),
    ],
}


@pytest.mark.parametrize("name", READERS)
def test_it_is_right_and_has_the_same_bits_in_any_batch(name):
    x, nodes = random(2, 5, 6, 8) + 3, [node("Conv", "x w", "image"), *READERS[name]]
    opened = session(make_model(nodes, {"x": any_size(x)}, None, CONSTANTS))
    (y,) = opened.run(None, {"x": x})
    np.testing.assert_allclose(y, in_float64(nodes, {"x": x}, CONSTANTS), atol=2e-5)
    assert_same_bits(opened.run(None, {"x": x[1:]}), [y[1:]])
