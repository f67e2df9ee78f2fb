import json
import threading
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_graph, make_node
from onnx.onnx_pb import ValueInfoProto

import ortcore
from ortcore.testing import make_model, open_session
from tests.plugins.native.support import NATIVE, NUMPY, random, session

CONSTANTS = {"one": np.int64(1), "two": np.int64(2), "five": np.int64(5), "yes": np.True_}


def node(op, inputs, outputs, **attributes):
    """Names are separated by spaces, and a dash is an input that is left out."""
    names = [name.strip("-") for name in inputs.split()]
    return make_node(op, names, outputs.split(), **attributes)


def graph(nodes, inputs, outputs):
    values = ([ValueInfoProto(name=name) for name in names.split()] for names in (inputs, outputs))
    return make_graph(nodes, "body", *values)


def model_of(nodes, outputs):
    inputs = {"n": (np.int64, []), "x": (np.float32, [None, 3])}
    return make_model(nodes, inputs, outputs.split(), {**CONSTANTS, "row": random(1, 3)})


def assert_as_the_core_runs_it(nodes, outputs):
    model = model_of(nodes, outputs)
    native, plain = session(model), open_session(model, [NUMPY])
    (partition,) = native.explain().partitions
    assert not partition.scope
    for trips, rows in [(3, 2), (0, 4), (1, 1), (-1, 2), (8, 50), (2, 0), (3, 2)]:
        feed = {"n": np.array(trips), "x": random(rows, 3)}
        for actual, expected in zip(native.run(None, feed), plain.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_carried_values_grow_swap_and_pass_through():
    body = [
        node("Concat", "grown a", "longer", axis=0),
        node("Transpose", "turned", "back"),
        node("Shape", "longer", "shape"),
        node("ReduceSum", "shape", "size", keepdims=0),
        node("Add", "total size", "sum"),
    ]
    body = graph(body, "i go grown a b turned same total", "go longer b a back same sum")
    outputs = "y0 y1 y2 y3 y4 y5"
    assert_as_the_core_runs_it([node("Loop", "n - row x row x x one", outputs, body=body)], outputs)


def test_outer_buffers_outlive_the_bodys_own():
    body = [
        node("Add", "v outer", "sum"),
        node("Softmax", "sum", "first", axis=0),
        node("Softmax", "first", "second", axis=1),
        node("Softmax", "second", "third", axis=0),
        node("Add", "third v", "next"),
    ]
    nodes = [
        node("Softmax", "x", "outer"),
        node("Neg", "x", "start"),
        node("Loop", "n yes start", "last", body=graph(body, "i go v", "go next")),
        node("Softmax", "x", "later", axis=0),
        node("Concat", "last later", "y", axis=0),
    ]
    assert_as_the_core_runs_it(nodes, "y")


def test_the_body_ends_the_loop():
    body = [node("Add", "k two", "next"), node("Less", "next n", "more")]
    nodes = [
        node("Less", "one n", "starts"),
        node("Loop", "- starts one", "y", body=graph(body, "i go k", "more next")),
    ]
    assert_as_the_core_runs_it(nodes, "y")


def test_loops_and_branches_nest():
    inner = graph([node("Add", "u w", "added")], "j on u", "on added")
    twice = graph([node("Loop", "i - v", "looped", body=inner)], "", "looped")
    other = graph([node("Identity", "w", "same")], "", "same")
    body = [
        node("Less", "i five", "early"),
        node("If", "early", "chosen", then_branch=twice, else_branch=other),
        node("Neg", "v", "negated"),
    ]
    body = graph(body, "i go v w", "go negated chosen")
    assert_as_the_core_runs_it([node("Loop", "n - x x", "y z", body=body)], "y z")


def idle_loop():
    body = graph([], "i go v", "go v")
    return model_of([node("Loop", "n - x", "y", body=body)], "y")


def test_terminate_stops_a_loop_that_launches_nothing():
    opened, options, x = session(idle_loop()), ortcore.RunOptions(), random(2, 3)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ortcore.Fail, match="terminate"):
        opened.run(None, {"n": np.array(2**62), "x": x}, options)
    np.testing.assert_array_equal(opened.run(None, {"n": np.array(300_000), "x": x})[0], x)


def test_a_profile_has_each_iteration(tmp_path):
    body = graph([node("Softmax", "v", "next")], "i go v", "go next")
    model = model_of([node("Loop", "n - x", "y", body=body)], "y")
    options = ortcore.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "p")
    opened = ortcore.InferenceSession(model.SerializeToString(), options, [NATIVE])
    opened.run(None, {"n": np.array(3), "x": random(2, 3)})
    events = json.loads(Path(opened.end_profiling()).read_text())
    assert [e["args"]["op_name"] for e in events if e["cat"] == "Node"].count("Softmax") == 3


def test_a_loop_stacks_its_results_and_inputs():
    body = [node("Softmax", "v", "next"), node("ReduceSum", "v", "total", keepdims=0)]
    body = graph(body, "i go v", "go next next v total i row")
    outputs = "y later earlier totals counts rows"
    assert_as_the_core_runs_it([node("Loop", "n - x", outputs, body=body)], outputs)


def test_a_stack_is_filled_anew_in_each_outer_iteration():
    inner = graph([node("Add", "u row", "added")], "j on u", "on added added")
    body = [
        node("Loop", "i - v", "last all", body=inner),
        node("ReduceSum", "all", "total", keepdims=0),
    ]
    body = graph(body, "i go v", "go last total")
    assert_as_the_core_runs_it([node("Loop", "n - x", "y z", body=body)], "y z")


def test_what_is_stacked_must_keep_its_shape():
    body = graph([node("Concat", "v v", "next", axis=0)], "i go v", "go next next")
    opened = session(model_of([node("Loop", "n - x", "y all", body=body)], "all"))
    with pytest.raises(ortcore.InvalidArgument, match="cannot be stacked"):
        opened.run(None, {"n": np.array(2), "x": random(2, 3)})


@pytest.mark.parametrize("axis, backward", [(0, 0), (0, 1), (-1, 1)])
def test_scan(axis, backward):
    body = [node("Mul", "a b", "both"), node("ReduceSum", "both", "total", keepdims=0)]
    body = graph([*body, node("Add", "v total", "next")], "v a b", "next next both")
    settings = {
        "scan_input_axes": [axis, axis],
        "scan_input_directions": [backward, 0],
        "scan_output_axes": [1, axis],
        "scan_output_directions": [0, backward],
    }
    scan = node("Scan", "row x x", "y sums products", body=body, num_scan_inputs=2, **settings)
    assert_as_the_core_runs_it([scan], "y sums products")


@pytest.mark.parametrize("reader", ["Gemm", "Add"])
def test_a_branch_may_have_another_rank_if_no_call_can_succeed_with_it(reader):
    branches = {
        "then_branch": graph([node("Flatten", "x", "matrix")], "", "matrix"),
        "else_branch": graph([node("ReduceSum", "x", "total", keepdims=0)], "", "total"),
    }
    inner = [
        node("Less", "n five", "early"),
        node("If", "early", "chosen", **branches),
        node(reader, "chosen row", "read", **{"transB": 1} if reader == "Gemm" else {}),
        node("Flatten", "read", "first", axis=0),
    ]
    other = graph([node("Neg", "x", "second")], "", "second")
    choice = node("If", "some", "y", then_branch=graph(inner, "", "first"), else_branch=other)
    model = model_of([node("Less", "one n", "some"), choice], "y")
    native, plain = open_session(model, [NATIVE]), open_session(model, [NUMPY])
    assert (len(native.explain().partitions) == 1) == (reader == "Gemm")
    for n in (0, 2, 7):
        feed = {"n": np.array(n), "x": random(4, 3)}
        if (reader, n) == ("Gemm", 7):
            with pytest.raises(ortcore.InvalidArgument, match="Gemm"):
                native.run(None, feed)
        else:
            np.testing.assert_allclose(native.run(None, feed), plain.run(None, feed), atol=1e-5)
