"""Results that a detour through floats, or an overflow on the way, would spoil."""

import math

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from ortcore.testing import assert_close
from tests.differential.generators.conversion import packed_formats
from tests.plugins.numpy.one_node import run

BIG, MOST, LEAST = 2**60 + 1, 2**63 - 1, -(2**63)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Div", ([BIG, -BIG, LEAST], [2, 2, 3]), {}, [2**59, -(2**59), -(2**63 // 3)]),
        ("Div", ([LEAST], [-1]), {}, [LEAST]),
        ("Mod", ([BIG, -BIG, LEAST], [4, 4, -1]), {}, [1, 3, 0]),
        ("Mod", ([BIG, -BIG, LEAST], [4, 4, -1]), {"fmod": 1}, [1, -1, 0]),
        ("Pow", ([3, -1, 2], [39, -3, -1]), {}, [3**39, -1, 0]),
        ("Pow", ([3], np.float32([39])), {}, [3**39]),
        ("Clip", ([MOST, 0], BIG, BIG + 2), {}, [BIG + 2, BIG]),
        ("Clip", ([MOST, LEAST], None, BIG), {}, [BIG, LEAST]),
        ("Shrink", ([BIG, -BIG],), {"bias": 2.0}, [BIG - 2, 2 - BIG]),
        ("ReduceMean", ([MOST, MOST - 2],), {}, [MOST - 1]),
        ("ReduceMean", ([-BIG, -BIG - 1],), {}, [-BIG]),
        ("ReduceSum", ([BIG, 2],), {}, [BIG + 2]),
        ("CumSum", ([BIG, 2], 0), {}, [BIG, BIG + 2]),
        ("ArgMax", ([BIG, BIG + 1, BIG],), {}, [1]),
        ("Range", (MOST - 2, MOST, 1), {}, [MOST - 2, MOST - 1]),
        ("Range", (LEAST, MOST, MOST), {}, [LEAST, -1, MOST - 1]),
        ("BitShift", ([-8, 8, -8], [64, -1, 1]), {"direction": "RIGHT"}, [-1, 0, -4]),
        ("ScatterElements", ([MOST], [0], [MOST - 3]), {"reduction": "mean"}, [MOST - 2]),
    ],
)
def test_int64(op_type, inputs, attributes, expected):
    assert_close(run(op_type, *inputs, opset=29, **attributes), np.array(expected))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("length", [6, 600])
def test_top_k_orders_extremes_and_breaks_ties_by_position(largest, length):
    x = np.random.default_rng(0).choice([LEAST, BIG, BIG + 1, MOST], (3, length))
    expected = [sorted(range(length), key=row.__getitem__, reverse=largest)[:4] for row in x]
    assert run("TopK", x, [4], largest=largest, outputs=2)[1].tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_within_three_roundings(dtype):
    sizes = np.concatenate([np.linspace(0, 7, 40_000), np.geomspace(1e-30, 1e38, 500), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    expected = np.array([math.erf(value) for value in x.tolist()])
    assert_close(run("Erf", x).astype(np.float64), expected, 3 * np.finfo(dtype).eps, 0)


def test_half_precision_sums_do_not_stall():
    ones = np.ones((5000, 2), np.float16)
    assert run("ReduceSum", ones, [0]).tolist() == [[5000, 5000]]
    assert run("CumSum", ones, 0)[-1].tolist() == [5000, 5000]


@pytest.mark.parametrize(
    ("op_type", "expected"),
    [
        ("Sigmoid", [0, 1, np.nan]),
        ("Softplus", [0, 1000, np.nan]),
        ("Mish", [0, 1000, np.nan]),
        ("Elu", [-1, 1000, np.nan]),
        ("Gelu", [0, 1000, np.nan]),
        ("Relu", [0, 1000, np.nan]),
    ],
)
def test_activations_do_not_overflow(op_type, expected):
    assert_close(run(op_type, np.float32([-1000, 1000, np.nan])), np.float32(expected))


@pytest.mark.parametrize(("name", "elements", "size"), packed_formats())
def test_packed_formats_decode_as_the_reference_does(name, elements, size):
    # Enough blocks to reach every entry of the largest codebook.
    blocks = 600 if name.startswith(("gguf:iq1_s", "gguf:iq2", "gguf:iq3")) else 64
    payload = np.random.default_rng(0).integers(0, 256, blocks * size).astype(np.uint8)
    attributes = {"format": name, "shape": [blocks, elements]}
    with np.errstate(all="ignore"):
        reference = ReferenceEvaluator(make_node("DequantizePacked", ["x"], ["y"], **attributes))
        (expected,) = reference.run(None, {"x": payload})
    assert_close(run("DequantizePacked", payload, opset=29, **attributes), expected, 0, 0)


def test_complex_values_move_like_any_other():
    x = np.complex64([1j, 0, 2 + 1j, 1j])
    assert run("Gather", x, [2]).tolist() == [2 + 1j]
    assert run("NonZero", x).tolist() == [[0, 2, 3]]
    assert run("Pad", x, [1, -3]).tolist() == [0, 1j]
    assert run("Unique", x, sorted=0).tolist() == [1j, 0, 2 + 1j]
    assert run("ScatterND", x, [[0]], x[:1], reduction="mul").tolist() == [-1, 0, 2 + 1j, 1j]
