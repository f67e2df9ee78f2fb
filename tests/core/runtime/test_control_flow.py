import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from ortcore import errors
from ortcore.testing import assert_close, make_model, open_session
from tests.core import fakes
from tests.core.fakes import NUMPY, fake, layout

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FLOATS = (np.float32, None)
COUNTERS = {"i": (np.int64, []), "go": (np.bool_, [])}
LINEUPS = pytest.mark.parametrize(
    "providers",
    [[NUMPY], [fakes.SecondDevice, NUMPY], [fakes.FixedShapes, NUMPY], [fake(ops={"Add"}), NUMPY]],
    ids=["numpy", "device", "fixed", "split"],
)


def body(nodes, inputs, outputs, constants=None):
    return make_model(nodes, inputs, outputs, constants).graph


def branch(op_type, *inputs):
    return body([make_node(op_type, inputs, ["r"])], {}, {"r": FLOATS})


def agree(model, providers, *feeds):
    session = open_session(model, providers)
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    for feed in feeds:
        assert_close(session.run(None, feed), peer.run(None, feed))
    return session


@LINEUPS
def test_if_captures_values_and_constants(providers):
    nodes = [
        make_node("Neg", ["x"], ["n"]),
        make_node(
            "If",
            ["c"],
            ["y"],
            then_branch=branch("Add", "n", "w"),
            else_branch=branch("Identity", "w"),
        ),
    ]
    model = make_model(nodes, {"x": X, "c": np.array(True)}, {"y": FLOATS}, {"w": X[0]})
    agree(model, providers, *({"x": X, "c": np.array(c)} for c in (True, False)))


def test_bodies_are_planned_across_providers_and_only_one_branch_runs():
    provider = fake(ops={"Add"})
    node = make_node(
        "If",
        ["c"],
        ["y"],
        "choose",
        then_branch=branch("Add", "x", "x"),
        else_branch=branch("Neg", "x"),
    )
    session = open_session(make_model([node], {"x": X, "c": np.array(True)}), [provider, NUMPY])
    assert sorted(layout(session)) == [("Fake", ["Add"]), ("NumPy", ["Neg"])]
    assert {p.scope for p in session.explain().partitions} == {
        "choose/then_branch",
        "choose/else_branch",
    }
    session.run(None, {"x": X, "c": np.array(False)})
    assert fakes.count(provider, "call") == 0


def test_a_constant_condition_leaves_only_its_branch():
    node = make_node(
        "If", ["c"], ["y"], then_branch=branch("Neg", "x"), else_branch=branch("Abs", "x")
    )
    model = make_model([node], {"x": X}, {"y": FLOATS}, {"c": True})
    assert not agree(model, [NUMPY], {"x": X}).explain().control_flow


def test_a_branch_that_cannot_work_for_these_shapes_harms_only_the_runs_that_take_it():
    node = make_node(
        "If", ["c"], ["y"], then_branch=branch("MatMul", "x", "x"), else_branch=branch("Neg", "x")
    )
    session = open_session(make_model([node], {"x": X, "c": np.array(True)}), [fake(), NUMPY])
    assert_close(session.run(None, {"x": X, "c": np.array(False)}), [-X])
    with pytest.raises(errors.InvalidArgument, match="MatMul"):
        session.run(None, {"x": X, "c": np.array(True)})


@LINEUPS
def test_a_carried_value_may_change_shape(providers):
    nodes = [
        make_node("Concat", ["s", "x"], ["longer"], axis=0),
        make_node("Shape", ["s"], ["size"]),
        make_node("Less", ["i", "three"], ["more"]),
    ]
    outputs = {"more": COUNTERS["go"], "longer": FLOATS, "size": (np.int64, [2])}
    loop = make_node(
        "Loop",
        ["n", "yes", "x"],
        ["y", "sizes"],
        body=body(nodes, {**COUNTERS, "s": FLOATS}, outputs),
    )
    constants = {"three": np.int64(3), "yes": True}
    model = make_model(
        [loop], {"x": X, "n": np.int64(0)}, {"y": FLOATS, "sizes": (np.int64, None)}, constants
    )
    agree(model, providers, *({"x": X, "n": np.array(n)} for n in (0, 1, 2, 9)))


@LINEUPS
def test_nested_bodies_may_reuse_names(providers):
    choice = make_node(
        "If",
        ["odd"],
        ["r2"],
        then_branch=branch("Add", "s", "x"),
        else_branch=branch("Mul", "s", "x"),
    )
    nodes = [
        make_node("Mod", ["i", "two"], ["m"]),
        make_node("Cast", ["m"], ["odd"], to=9),
        choice,
        make_node("Identity", ["go"], ["on"]),
    ]
    inner = body(
        nodes, {**COUNTERS, "s": FLOATS}, {"on": COUNTERS["go"], "r2": FLOATS}, {"two": np.int64(2)}
    )
    loops = [
        make_node("Loop", ["n", "", source], [target], body=inner)
        for source, target in ("xa", "ay")
    ]
    agree(make_model(loops, {"x": X}, {"y": FLOATS}, {"n": np.int64(3)}), providers, {"x": X})


@LINEUPS
@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_scan_axes_and_directions(providers, axis, backwards):
    nodes = [make_node("Add", ["s", "row"], ["t"]), make_node("Neg", ["t"], ["out"])]
    scan = make_node(
        "Scan",
        ["first", "x"],
        ["last", "all"],
        body=body(nodes, {"s": FLOATS, "row": FLOATS}, {"t": FLOATS, "out": FLOATS}),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[backwards],
        scan_output_axes=[axis],
        scan_output_directions=[backwards],
    )
    first = {"first": X.take(0, axis)}
    agree(make_model([scan], {"x": X}, {"last": FLOATS, "all": FLOATS}, first), providers, {"x": X})


def test_a_condition_of_several_elements_names_the_node():
    node = make_node(
        "If", ["c"], ["y"], "choose", then_branch=branch("Neg", "x"), else_branch=branch("Abs", "x")
    )
    session = open_session(make_model([node], {"x": X, "c": (np.bool_, None)}), [NUMPY])
    with pytest.raises(errors.InvalidArgument, match=r"'choose'.*one element"):
        session.run(None, {"x": X, "c": np.array([True, False])})
