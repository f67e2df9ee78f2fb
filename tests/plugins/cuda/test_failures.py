"""A passing error changes no kernel, and a bug never passes for a refusal."""

import warnings

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.errors import Fail, FallbackWarning, InvalidArgument, OrtcoreError
from ortcore.testing import make_model, open_session
from ortcore_cuda.planning.trace import Trace
from tests.plugins.cuda.support import CUDA, NUMPY, assert_near, launches, random, wide

pytestmark = pytest.mark.usefixtures("machine", "gpu")

FEED = {"x": random(1, 2, 4, 4)}
MODEL = make_model(
    [make_node("Conv", ["x", "w"], ["c"]), make_node("MatMul", ["c", "m"], ["y"])],
    FEED,
    None,
    {"w": random(3, 2, 2, 2), "m": random(3, 5)},
)
LIBRARIES = {"conv (cuDNN)": 1, "matmul (cuBLASLt)": 1}
FUNCTIONS = [
    *("cublasLtCreate", "cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmul", "cudnnCreate"),
    *("cudnnGetConvolutionForwardWorkspaceSize", "cudnnConvolutionForward"),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("status", "message"),
    [("ALLOC_FAILED", "is out of memory: cu"), ("EXECUTION_FAILED", "EXECUTION_FAILED")],
)
def test_a_passing_error_fails_the_call_and_changes_no_kernel(machine, function, status, message):
    session = open_session(MODEL, [CUDA, NUMPY])
    machine.failing[function] = lambda *arguments: status
    with pytest.raises(Fail, match=message):
        session.run(None, FEED)
    machine.failing.clear()
    machine.counts()
    session.run(None, FEED)
    assert launches(machine) == LIBRARIES


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_library_that_lacks_memory_is_given_the_pools_free_blocks(machine, function):
    session = open_session(MODEL, [CUDA, NUMPY])
    statuses = iter(["ALLOC_FAILED"])
    machine.failing[function] = lambda *arguments: next(statuses, None)
    (y,) = session.run(None, FEED)
    assert launches(machine).keys() == LIBRARIES.keys()
    assert y.tobytes() == open_session(MODEL, [CUDA]).run(None, FEED)[0].tobytes()


@pytest.mark.parametrize("function", ["cublasLtMatmul", "cudnnConvolutionForward"])
def test_a_kernel_that_has_answered_is_never_replaced(machine, function):
    session = open_session(MODEL, [CUDA, NUMPY])
    session.run(None, FEED)
    machine.failing[function] = lambda *arguments: "NOT_SUPPORTED"
    with pytest.raises(Fail, match="NOT_SUPPORTED"):
        session.run(None, FEED)
    machine.failing.clear()
    machine.counts()
    session.run(None, FEED)
    assert launches(machine) == LIBRARIES


def test_a_driver_that_lacks_memory_does_not_move_the_session(machine):
    model = make_model([make_node("Neg", ["x"], ["y"])], FEED)
    session = open_session(model, [CUDA, NUMPY])
    machine.failing["load"] = True
    with pytest.raises(Fail, match="is out of memory: CUDA_ERROR_OUT_OF_MEMORY"):
        session.run(None, FEED)
    machine.failing.clear()
    session.run(None, FEED)
    assert launches(machine) == {"elementwise": 1}


def _raising(kind):
    def fail(*arguments, **keywords):
        raise kind("planted")

    return fail


SOFTMAX = make_model([make_node("Softmax", ["x"], ["y"])], FEED)
CUMSUM = make_model([make_node("CumSum", ["x", "axis"], ["y"])], FEED, None, {"axis": 3})


@pytest.mark.parametrize(
    "bug", [TypeError, IndexError, AttributeError, KeyError, ValueError, ZeroDivisionError]
)
@pytest.mark.parametrize("place", ["operator", "borrowed kernel", "fusion"])
def test_a_bug_is_raised_and_not_declined(monkeypatch, bug, place):
    if place == "operator":
        monkeypatch.setattr(Trace, "launch", _raising(bug))
    else:
        name = "cupy.cumsum" if place == "borrowed kernel" else "ortcore_cuda.lowering.node_steps"
        monkeypatch.setattr(name, _raising(bug))
    model = CUMSUM if place == "borrowed kernel" else SOFTMAX
    with warnings.catch_warnings(), pytest.raises((OrtcoreError, bug), match="planted"):
        # Were it declined, NumPy would answer.
        warnings.simplefilter("ignore", FallbackWarning)
        open_session(model, [CUDA, NUMPY]).run(None, FEED)


def test_what_cupy_does_not_implement_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr("cupy.cumsum", _raising(NotImplementedError))
    with pytest.warns(FallbackWarning, match="CumSum.*CuPy cannot run this"):
        (y,) = open_session(CUMSUM, [CUDA, NUMPY]).run(None, FEED)
    assert_near(y, wide(FEED["x"])[0].cumsum(3))


@pytest.mark.parametrize(
    ("op_type", "second", "error", "message"),
    [
        ("MatMul", random(5, 2), InvalidArgument, ""),
        ("Reshape", np.array([5, -1]), InvalidArgument, "reshape"),
        ("ReduceSum", np.array([7]), InvalidArgument, "axis 7 is out of range"),
        ("CumSum", np.array(7), InvalidArgument, "axis 7 is out of range"),
        ("Tile", np.array([2**31] * 4), Fail, "memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_node(op_type, second, error, message):
    feed = {**FEED, "second": second}
    inputs = {name: (array.dtype, [None] * array.ndim) for name, array in feed.items()}
    model = make_model([make_node(op_type, [*feed], ["y"], name="culprit")], inputs)
    with pytest.raises(error, match=f"culprit.*{message}"):
        open_session(model, [CUDA], strict=True).run(None, feed)
