"""MatMul and Gemm: cuBLASLt's layouts and epilogues, and the plain kernel behind it."""

import re

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.errors import FallbackWarning
from tests.plugins.cuda.support import (
    BF16,
    F16,
    F32,
    F64,
    assert_launched,
    assert_near,
    gelu,
    launches,
    random,
    run,
    session_for,
    wide,
)

pytestmark = pytest.mark.usefixtures("gpu")
MATMUL = [make_node("MatMul", ["a", "b"], ["y"])]
SHAPES = [
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((2, 3, 5, 33), (33, 9)),
    ((3, 5, 7), (3, 7, 1)),
    ((5, 7), (3, 7, 9)),
    ((2, 1, 5, 7), (3, 7, 9)),
    ((4, 0), (0, 3)),
    ((0, 4), (4, 3)),
]


@pytest.mark.parametrize("dtype", [F32, F16, BF16, F64], ids=str)
@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_matmul(dtype, left, right):
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype, seed=1)
    assert_near(run(MATMUL, {"a": a, "b": b})[0], np.matmul(*wide(a, b)), dtype)


def test_integer_products_are_exact():
    a, b = np.array([[2**40 + 1, 3]]), np.array([[2**20 + 1], [-5]])
    assert run(MATMUL, {"a": a, "b": b})[0].item() == (2**40 + 1) * (2**20 + 1) - 15


def test_transposed_and_sliced_operands_are_read_in_place(gpu):
    x, z = random(3, 7, 5), random(3, 9, 12)
    nodes = [
        make_node("Transpose", ["x"], ["a"], perm=[0, 2, 1]),
        make_node("Slice", ["z", "start", "end", "axes"], ["part"]),
        make_node("FusedMatMul", ["a", "part"], ["y"], domain="com.microsoft", transB=1, alpha=0.5),
    ]
    (y,) = run(nodes, {"x": x, "z": z}, None, {"start": [1], "end": [8], "axes": [2]})
    assert_near(y, 0.5 * np.einsum("bkm,bnk->bmn", *wide(x, z[..., 1:8])))
    assert_launched(gpu, {"matmul (cuBLASLt)": 1})


def _linear(activation, **attributes):
    return [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("Add", ["b", "product"], ["sum"]),
        make_node(activation, ["sum"], ["y"], **attributes),
    ]


@pytest.mark.parametrize("form", ["relu", "tanh", "none"])
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_the_library_adds_the_bias_and_our_kernel_activates(gpu, dtype, form):
    x, w, b = (random(*shape, dtype=dtype) for shape in ((2, 5, 16), (16, 24), (24,)))
    nodes = _linear("Relu") if form == "relu" else _linear("Gelu", approximate=form)
    (y,) = run(nodes, {"x": x}, None, {"w": w, "b": b})
    total = np.matmul(*wide(x, w)) + wide(b)[0]
    assert_near(y, np.maximum(total, 0) if form == "relu" else gelu(total, form), dtype)
    assert_launched(gpu, {"matmul (cuBLASLt)+bias": 1, "elementwise": 1})


@pytest.mark.parametrize("shape", [(), (5, 1), (1, 1, 1, 5), (5, 5)], ids=str)
def test_a_bias_that_is_not_a_row_is_added_afterwards(shape):
    x, w, b = random(5, 3), random(3, 5), random(*shape)
    (y,) = run(_linear("Relu"), {"x": x}, None, {"w": w, "b": b})
    assert_near(y, np.maximum(np.matmul(*wide(x, w)) + b, 0))


def test_projections_of_one_input_are_one_product(gpu):
    x, constants, nodes = random(2, 3, 8), {}, []
    for name, width in (("q", 4), ("k", 12)):
        constants |= {f"w{name}": random(8, width), f"b{name}": random(width)}
        nodes += [
            make_node("MatMul", ["x", f"w{name}"], [f"p{name}"]),
            make_node("Add", [f"p{name}", f"b{name}"], [name]),
        ]
    for name, y in zip("qk", run(nodes, {"x": x}, ["q", "k"], constants)):
        assert_near(y, wide(x)[0] @ constants[f"w{name}"] + constants[f"b{name}"])
    assert_launched(gpu, {"matmul (cuBLASLt)+bias": 1, "elementwise": 2})


@pytest.mark.parametrize("op_type", ["MatMul", "Conv"])
def test_tf32_is_off_unless_asked_for(gpu, op_type):
    # TF32 keeps 10 bits of a fraction, so to it these are all 1.
    tail = (8, 8) * (op_type == "Conv")
    a, b = np.full((64, 64, *tail), 1 + 2**-13, F32), np.ones((64, 64, *tail), F32)
    nodes, feed = [make_node(op_type, ["a", "b"], ["y"])], {"a": a, "b": b}
    exact, rough = (
        run(nodes, feed, **options)[0] / b[0].size for options in ({}, {"use_tf32": "1"})
    )
    np.testing.assert_allclose(exact, 1 + 2**-13, rtol=5e-5)
    assert gpu is None or (rough == 1).all()


@pytest.mark.parametrize(
    "failing",
    ["no heuristic", "cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul", "cublasLtCreate"],
)
@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_what_cublaslt_turns_down_goes_to_the_plain_kernel(machine, failing, dtype):
    machine.failing[failing] = lambda *arguments: "NOT_SUPPORTED"
    x, w, b = (random(*shape, dtype=dtype) for shape in ((2, 5, 7), (7, 3), (3,)))
    session = session_for(_linear("Relu"), {"x": x}, None, {"w": w, "b": b})
    with pytest.warns(FallbackWarning) as caught:
        session.run(None, {"x": x})
    assert re.match(r"cuBLASLt cannot compute a float.* plain", str(caught[-1].message))
    machine.counts()
    assert_near(session.run(None, {"x": x})[0], np.maximum(np.matmul(*wide(x, w)) + b, 0), dtype)
    assert launches(machine) == {"matmul": 1, "elementwise": 1}


def test_a_missing_epilogue_costs_only_the_fusion(machine):
    operations = machine.libraries["cublasLt"].objects
    machine.failing["cublasLtMatmul"] = lambda _, operation, *rest: (
        operations[operation].values[7] != 1 and "NOT_SUPPORTED"
    )
    x, w, b = random(5, 7), random(7, 3), random(3)
    with pytest.warns(FallbackWarning, match="cannot add a bias"):
        (y,) = run(_linear("Relu"), {"x": x}, None, {"w": w, "b": b})
    assert_near(y, np.maximum(np.matmul(*wide(x, w)) + b, 0))
    assert launches(machine) == {"matmul (cuBLASLt)": 1, "elementwise": 1}
