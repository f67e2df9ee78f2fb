"""Shapes that NumPy would broadcast or wrap round, and attributes that mean nothing."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument, InvalidGraph
from tests.plugins.numpy.one_node import run


def ones(*shape):
    return np.ones(shape, np.float32)


IMAGE, HEADS, BYTES = ones(1, 2, 4, 4), ones(1, 2, 3, 4), np.ones((2, 3), np.uint8)
SEQUENCE = [ones(3, 2, 4), ones(1, 5, 4), ones(1, 5, 5)]
CASES = [
    ("Attention", [HEADS, ones(1, 3, 3, 4), ones(1, 3, 3, 4)], {}),
    ("Attention", [HEADS, HEADS, HEADS, ones(2, 3)], {}),
    ("Attention", [HEADS, HEADS, HEADS, None, HEADS], {}),
    ("Attention", [HEADS, HEADS, HEADS, None, None, None, np.array([4])], {}),
    ("Attention", [ones(1, 3, 4)] * 3, {}),
    ("AffineGrid", [ones(1, 2, 3), np.array([2, 1, 4, 4])], {}),
    ("AveragePool", [IMAGE], {"kernel_shape": [5, 5]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2]}),
    ("BatchNormalization", [IMAGE, ones(1), ones(2), ones(2), ones(2)], {}),
    ("CausalConvWithState", [ones(1, 2, 4), ones(1, 1, 3)], {"outputs": 2}),
    ("Conv", [IMAGE, ones(2, 2, 3, 3), ones(1)], {}),
    ("Conv", [IMAGE, ones(2, 2, 3, 3)], {"group": 0}),
    ("Conv", [IMAGE, ones(2, 2, 3, 3)], {"auto_pad": "SAME"}),
    ("Conv", [IMAGE, ones(2, 2, 3, 3)], {"pads": [1, 1]}),
    ("Conv", [IMAGE, ones(2, 2, 3, 3)], {"dilations": [0, 1]}),
    ("Conv", [IMAGE, ones(2, 2)], {}),
    ("ConvTranspose", [IMAGE, ones(3, 2, 3, 3)], {}),
    ("ConvTranspose", [IMAGE, ones(2, 2, 3, 3)], {"output_padding": [1, 1]}),
    ("DeformConv", [IMAGE, ones(1, 2, 3, 3), ones(1, 18, 1, 1)], {}),
    ("DFT", [ones(1, 4, 3)], {}),
    ("DFT", [ones(1, 4, 2)], {"onesided": 1}),
    ("DFT", [ones(1, 4, 2), None, np.array(-1)], {}),
    ("Einsum", [ones(2, 3), ones(4, 2)], {"equation": "ij,jk->ik"}),
    ("Einsum", [ones(2, 3)], {"equation": "ij->k"}),
    ("Gemm", [ones(1, 2, 3), ones(3, 2)], {}),
    ("GridSample", [IMAGE, ones(1, 2, 2, 2)], {"padding_mode": "wrap"}),
    ("GroupNormalization", [IMAGE, ones(2), ones(2)], {"num_groups": 3}),
    ("LinearAttention", [ones(1, 2, 4)] * 3, {"q_num_heads": 2, "kv_num_heads": 2, "outputs": 2}),
    ("LpNormalization", [IMAGE], {"p": 3}),
    ("LRN", [IMAGE], {"size": 0}),
    ("MatMul", [ones(2, 3, 4), ones(3, 4, 2)], {}),
    ("MatMulInteger", [BYTES, BYTES.T, BYTES[0]], {}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [-1, 1]}),
    ("MaxRoiPool", [IMAGE, np.float32([[1, 0, 0, 2, 2]])], {"pooled_shape": [1, 1]}),
    ("NonMaxSuppression", [ones(1, 3, 4), ones(1, 1, 2)], {}),
    ("Resize", [IMAGE], {}),
    ("Resize", [IMAGE, None, np.float32([1, 1, 0, 2])], {}),
    ("Resize", [IMAGE, None, np.float32([2, 2])], {}),
    ("Resize", [IMAGE, None, ones(4)], {"mode": "area"}),
    ("RNN", SEQUENCE, {"activations": ["Gelu"]}),
    ("RNN", SEQUENCE, {"hidden_size": 4}),
    ("RNN", SEQUENCE, {"direction": "bidirectional"}),
    ("RNN", [*SEQUENCE, None, np.int32([4, 1])], {}),
    ("RNN", [*SEQUENCE, None, None, ones(1, 1, 5)], {}),
    ("RoiAlign", [IMAGE, ones(1, 4) * np.nan, np.array([0])], {}),
    ("RotaryEmbedding", [HEADS, ones(5, 2), ones(5, 2), np.array([[0, 1, -1]])], {}),
    ("SoftmaxCrossEntropyLoss", [ones(2, 3), np.array([0, -1])], {}),
    ("STFT", [ones(1, 4, 1), np.array(1), ones(8)], {}),
    ("STFT", [ones(1, 4, 1), np.array(0)], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[c[0] for c in CASES])
def test_the_error_names_the_node(op_type, inputs, attributes):
    with pytest.raises((InvalidArgument, InvalidGraph), match="'subject'"):
        run(op_type, *inputs, **attributes)
