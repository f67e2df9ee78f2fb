"""Placement, copies, the arena and graph capture."""

import gc

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.errors import FallbackWarning
from ortcore.testing import make_model, open_session
from tests.plugins.cuda.support import (
    CUDA,
    assert_near,
    launches,
    random,
    session_for,
    softmax,
    wide,
)

LAYERS = [
    node
    for i in range(6)
    for node in (
        make_node("MatMul", [f"x{i}", "w"], [f"p{i}"]),
        make_node("Softmax", [f"p{i}"], [f"x{i + 1}"]),
    )
]
WEIGHT = random(16, 16)


def layered(**options):
    return session_for(LAYERS, {"x0": random(1, 16)}, None, {"w": WEIGHT}, **options)


def check_layers(session, rows, seed=0, run_options=None):
    x = random(rows, 16, seed=seed)
    (y,) = session.run(None, {"x0": x}, run_options)
    (exact,) = wide(x)
    for _ in range(6):
        exact = softmax(exact @ WEIGHT)
    assert_near(y, exact, tolerance=1e-5)


def test_weights_are_uploaded_once_for_all_shapes_and_partitions(machine):
    nodes = [*LAYERS[:2], make_node("Neg", ["x1"], ["n"]), make_node("MatMul", ["n", "w"], ["y"])]
    model = make_model(nodes, {"x0": (np.float32, [None, 16])}, None, {"w": WEIGHT})
    session = open_session(model, [(CUDA, {"exclude_ops": "Neg"})])
    assert [part.provider == CUDA for part in session.explain().partitions] == [True, False, True]
    for rows in (1, 2):
        session.run(None, {"x0": random(rows, 16)})
    assert machine.counts()["upload"] == 1 + 2 * 2
    # A plan for many lengths also uploads its sizes, where a kernel of ours reads them.
    session.run(None, {"x0": random(3, 16)})
    assert machine.counts()["upload"] == 2 + 1


def test_shape_arithmetic_stays_on_the_host_even_across_partitions(machine):
    nodes = [
        make_node("Exp", ["x"], ["e"]),
        make_node("Shape", ["e"], ["shape"]),
        make_node("Neg", ["shape"], ["negated"]),
        make_node("Abs", ["negated"], ["same"]),
        make_node("Gather", ["same", "order"], ["swapped"]),
        make_node("Reshape", ["e", "swapped"], ["y"]),
    ]
    model = make_model(nodes, {"x": (np.float32, [None, None])}, None, {"order": [1, 0]})
    session = open_session(model, [(CUDA, {"exclude_ops": "Neg"})])
    for shape in ((2, 3), (5, 1)):
        x = random(*shape)
        assert_near(session.run(None, {"x": x})[0], np.exp(*wide(x)).reshape(shape[::-1]))
        counts = machine.counts()
        assert (counts["upload"], counts["download"], counts["wait"]) == (1, 1, 0)


def test_shape_arithmetic_stays_on_the_host_within_a_loop(machine):
    scalars, flat = {"step": (np.int64, []), "go": (np.bool_, [])}, (np.float32, [None])
    inner = [
        make_node("Gather", ["shape", "order"], ["swapped"]),
        make_node("Reshape", ["state", "swapped"], ["grid"]),
        make_node("Softmax", ["grid"], ["rows"]),
        make_node("Reshape", ["rows", "all"], ["next"]),
    ]
    body = make_model(inner, {**scalars, "state": flat}, {"go": scalars["go"], "next": flat}).graph
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Reshape", ["x", "all"], ["first"]),
        make_node("Loop", ["thrice", "", "first"], ["y"], body=body),
    ]
    x = random(2, 3)
    session = session_for(nodes, {"x": x}, None, {"order": [1, 0], "all": [-1], "thrice": 3})
    expected = softmax(softmax(softmax(wide(x)[0].reshape(3, 2)))).ravel()
    assert_near(session.run(None, {"x": x})[0], expected)
    counts = machine.counts()
    assert (counts["upload"], counts["download"], counts["wait"]) == (1, 1, 0)


def test_a_shape_that_is_fed_selects_the_plan(machine):
    x = random(12)
    feed = {"x": x, "shape": np.array([3, 4])}
    session = session_for(
        [make_node("Reshape", ["x", "shape"], ["y"])], feed, enable_cuda_graph=True
    )
    for shape in [(3, 4)] * 4 + [(2, 6), (3, 4)]:
        feed["shape"][:] = shape
        np.testing.assert_array_equal(session.run(None, feed)[0], x.reshape(shape), strict=True)
    assert machine.counts()["upload"] == 6


def test_a_shape_that_depends_on_data_is_fetched(machine):
    nodes = [
        make_node("ReduceSum", ["mask"], ["count"], keepdims=0),
        make_node("Range", ["zero", "count", "one"], ["y"]),
    ]
    mask = np.zeros((2, 5), np.int64)
    session = session_for(nodes, {"mask": mask}, None, {"zero": 0, "one": 1})
    for count in (3, 0, 7):
        mask.flat[:] = np.arange(10) < count
        assert session.run(None, {"mask": mask})[0].tolist() == list(range(count))


def test_values_stay_on_the_device_round_a_borrowed_kernel(machine):
    nodes = [
        make_node("Exp", ["x"], ["e"]),
        make_node("CumSum", ["e", "axis"], ["c"], reverse=1),
        make_node("Mul", ["c", "e"], ["y"]),
    ]
    x = random(3, 5)
    session = session_for(nodes, {"x": x}, None, {"axis": 1})
    (y,) = session.run(None, {"x": x})
    (e,) = np.exp(wide(x))
    assert_near(y, e[:, ::-1].cumsum(1)[:, ::-1] * e)
    counts = machine.counts()
    assert (counts["upload"], counts["download"], counts["wait"]) == (1, 1, 0)


def test_the_arena_reuses_memory_and_a_call_allocates_only_its_edges(machine):
    session, size = layered(arena_extend_strategy="kSameAsRequested"), 64 * 16 * 4
    check_layers(session, 64)
    # The weight, two of the eleven intermediates, and the library's workspace.
    assert machine.allocated == WEIGHT.nbytes + 2 * size + 1024
    blocks = len(machine._blocks)
    for seed in range(3):
        check_layers(session, 64, seed)
    assert len(machine._blocks) <= blocks + 1


def test_each_shape_is_captured_after_its_warm_up_and_then_replayed(machine):
    session = layered(enable_cuda_graph="1")
    for rows in (4, 2):
        seen = []
        for seed in range(4):
            check_layers(session, rows, seed)
            counts = machine.counts()
            seen.append((counts["softmax"], counts["capture"], counts["graph"]))
        assert seen == [(6, 0, 0), (6, 0, 0), (0, 1, 1), (0, 0, 1)]
    check_layers(session, 4)
    assert launches(machine) == {"graph": 1, "device copy": 2}


def test_a_graph_is_captured_again_when_the_arena_has_moved(machine):
    session = layered(enable_cuda_graph="1", min_num_runs_before_cuda_graph_capture="0")
    for rows in (2, 2, 100, 2, 2):
        check_layers(session, rows)
    counts = machine.counts()
    assert (counts["capture"], counts["graph"]) == (2, 3)


def test_a_call_can_ask_to_skip_the_graph(machine):
    session, options = layered(enable_cuda_graph="1"), ortcore.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    for _ in range(4):
        check_layers(session, 2, run_options=options)
    assert not machine.counts()["graph"]


@pytest.mark.parametrize("failing", ["begin_capture", "cublasLtMatmul"])
def test_a_failed_capture_warns_once_and_keeps_the_libraries(machine, failing):
    session = layered(enable_cuda_graph="1", min_num_runs_before_cuda_graph_capture="1")
    check_layers(session, 2)
    machine.failing[failing] = lambda *arguments: (
        machine.streams[arguments[-1]].captured is not None and "NOT_SUPPORTED"
    )
    with pytest.warns(FallbackWarning, match="capture failed") as caught:
        for seed in range(3):
            check_layers(session, 2, seed)
    assert len(caught) == 1
    assert machine.counts()["matmul (cuBLASLt)"] == 4 * 6


def test_a_bad_index_is_caught_in_a_replayed_graph(machine):
    table, node = random(5, 4), make_node("Gather", ["table", "ids"], ["y"], name="lookup")
    session = session_for(
        [node], {"ids": np.array([0])}, None, {"table": table}, enable_cuda_graph=True
    )
    for _ in range(3):
        session.run(None, {"ids": np.array([1, 2])})
    with pytest.raises(ortcore.errors.InvalidArgument, match="lookup"):
        session.run(None, {"ids": np.array([1, 2**40])})
    np.testing.assert_array_equal(session.run(None, {"ids": np.array([-1, 0])})[0], table[[-1, 0]])
    assert machine.counts()["graph"] == 3


def test_a_dropped_session_gives_everything_back(machine):
    session = layered(enable_cuda_graph="1")
    for _ in range(3):
        check_layers(session, 3)
    del session
    gc.collect()
    assert machine.allocated == 0
    assert not machine.libraries["cublasLt"].objects
