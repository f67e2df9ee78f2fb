"""Bad input ends in an error that names the node and the cause."""

import numpy as np
import pytest

from ortcore.errors import Fail, InvalidArgument, InvalidGraph
from tests.plugins.numpy.one_node import run

X = np.zeros((2, 3), np.float32)
EMPTY = np.zeros((2, 0), np.float32)
BYTES = np.uint8([1, 9])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("Gather", (X, [2]), {}, "index 2 is out of range"),
        ("Gather", (EMPTY, [-3]), {}, "index -3 is out of range"),
        ("GatherElements", (X, [[0, 0, 0, 0]]), {}, "do not fit"),
        ("GatherND", (X, [[0, 3]]), {}, "index 3 is out of range"),
        ("ScatterND", (X, [[0]], X), {}, "updates must have shape"),
        ("ScatterND", (X, [[0], [1]], X), {"reduction": "max", "opset": 16}, "reduction"),
        ("ScatterElements", (X, [[0]], X), {}, "indices have shape"),
        ("TensorScatter", (X, X, [0, 1]), {"axis": 1}, "write_indices"),
        ("Compress", (X, [False, False, True]), {"axis": 0}, "index 2 is out of range"),
        ("OneHot", ([1], 0, [0, 1]), {}, "depth must be positive"),
        ("Slice", (X, [0], [1], [0], [0]), {}, "step"),
        ("Unsqueeze", (X, [0, -4]), {}, "twice"),
        ("Split", (X,), {"num_outputs": 2**40}, "outputs"),
        ("ArgMax", (EMPTY,), {"axis": 1}, "empty"),
        ("Clip", (X, X), {}, "scalars"),
        ("Mod", (X, X), {"fmod": 2}, "fmod"),
        ("BitShift", (BYTES, BYTES), {"direction": "UP"}, "direction"),
        ("QuantizeLinear", (X, np.float32([1, 2])), {}, r"must have shape \(3,\)"),
        ("DequantizeLinear", (BYTES, np.float32(1), BYTES), {"axis": 0}, "zero point"),
        ("Pack", (BYTES,), {"bits": 3, "opset": 29}, "code 9"),
        ("Unpack", (BYTES, 9), {"bits": 3, "opset": 29}, "exactly 9"),
        ("Dropout", (X, np.float32(1), True), {}, "ratio"),
        ("Multinomial", (X - np.inf,), {}, "finite"),
        ("SwiGLU", (X, X[:1]), {}, "one shape"),
    ],
)
def test_bad_operands_and_attributes(op_type, inputs, attributes, cause):
    with pytest.raises((InvalidArgument, InvalidGraph), match=f"{op_type} node 'subject'.*{cause}"):
        run(op_type, *inputs, **attributes)


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_integer_division_by_zero(op_type, dtype):
    with pytest.raises(Fail, match=r"'subject'.*division by zero"):
        run(op_type, np.array([1, 2], dtype), np.array([1, 0], dtype))


def test_an_axis_may_repeat_where_that_is_unambiguous():
    assert run("ReduceSum", X, [0, -2]).shape == (1, 3)
    assert run("Squeeze", X[:1], [0, 0]).shape == (3,)


@pytest.mark.filterwarnings("error")
def test_float_division_by_zero_is_silent():
    assert run("Div", np.float32([1]), np.float32([0])).tolist() == [np.inf]
