"""Placement, copies, late compilation and fallback."""

import gc
import json
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore import errors
from ortcore.plugin import Claim, Device, Instruction, RunContext, Schedule
from ortcore.testing import assert_close, make_model, open_session
from tests.core import fakes
from tests.core.fakes import NUMPY, count, fake, layout

X = np.array([[1.0, -2.0, 3.0]], np.float32)


def chain(*op_types, shape=("rows", 3)):
    nodes = [
        make_node(op_type, [f"v{n}" if n else "x"], [f"v{n + 1}"], name=f"{op_type.lower()}{n}")
        for n, op_type in enumerate(op_types)
    ]
    return make_model(nodes, {"x": (np.float32, shape)})


def test_providers_claim_in_the_users_order_and_each_refusal_has_a_reason():
    first, second = fake(name="A", ops={"Neg"}), fake(name="B", ops={"Neg", "Relu"})
    session = open_session(chain("Neg", "Relu", "Abs"), [first, second, NUMPY])
    assert layout(session) == [("A", ["Neg"]), ("B", ["Relu"]), ("NumPy", ["Abs"])]
    report = json.loads(json.dumps(session.explain().to_dict()))
    assert [(d["node"], d["provider"], d["reason"]) for d in report["declined"]] == [
        ("relu1", "A", "Relu is not on the list"),
        ("abs2", "A", "Abs is not on the list"),
        ("abs2", "B", "Abs is not on the list"),
    ]
    assert {part["host"] for part in report["partitions"]} == {"local"}
    assert "Relu is not on the list" in str(session.explain())


@pytest.mark.parametrize(
    "options", [{"exclude_ops": "Sin, Relu"}, {"exclude_ops": ["Relu"]}, {"exclude_nodes": "relu1"}]
)
def test_exclusions(options):
    session = open_session(chain("Neg", "Relu"), [(fake(), options), NUMPY])
    assert layout(session) == [("Fake", ["Neg"]), ("NumPy", ["Relu"])]


def test_strict_mode_names_the_node_and_each_refusal():
    providers = [fake(name="A", ops={"Neg"}), (fake(name="B"), {"exclude_ops": "Relu"})]
    with pytest.raises(
        errors.Fail, match=r"(?s)'relu1'.*A: Relu is not.*B: Relu is in exclude_ops"
    ):
        open_session(chain("Neg", "Relu"), providers, strict=True)


def test_strict_mode_does_not_count_folded_nodes():
    nodes = [make_node("Abs", ["w"], ["a"]), make_node("Add", ["x", "a"], ["y"])]
    session = open_session(
        make_model(nodes, {"x": X}, None, {"w": X}), [fake(ops={"Add"})], strict=True
    )
    assert session.get_providers() == ["FakeExecutionProvider"]
    assert_close(session.run(None, {"x": X}), [X + abs(X)])


def test_claiming_a_node_twice_is_the_providers_fault():
    greedy = fake(claim=lambda self, graph, free, context: [Claim(free[0])] * 2)
    with pytest.raises(errors.Fail, match="was not free"):
        open_session(chain("Neg"), [greedy])


def test_a_partition_that_only_moves_data_goes_to_its_neighbour():
    session = open_session(chain("Neg", "Transpose", "Abs"), [fake(ops={"Transpose"}), NUMPY])
    assert layout(session) == [("NumPy", ["Neg", "Transpose", "Abs"])]
    assert layout(open_session(chain("Transpose"), [fake(), NUMPY])) == [("Fake", ["Transpose"])]


def test_a_named_provider_keeps_what_it_computes_however_small():
    provider = fake(ops={"Relu"}, worthwhile=lambda self, nodes: False)
    assert ("Fake", ["Relu"]) in layout(open_session(chain("Neg", "Relu"), [provider, NUMPY]))


@pytest.mark.parametrize(("second_id", "copies"), [(0, 1), (1, 3)])
def test_copies_happen_only_between_different_devices(second_id, copies):
    events = []
    first = fake(fakes.SecondDevice, "A", ops={"Neg"}, events=events)
    second = fake(fakes.SecondDevice, "B", key=Device("fake", second_id), events=events)
    session = open_session(chain("Neg", "Relu", "Neg"), [first, second, NUMPY])
    assert_close(session.run(None, {"x": X}), [-np.maximum(-X, 0)])
    assert (count(first, "upload"), count(first, "download")) == (copies, copies)


def test_a_value_is_copied_to_a_device_once():
    nodes = [
        make_node("Neg", ["x"], ["a"]),
        make_node("Abs", ["a"], ["b"]),
        make_node("Add", ["b", "x"], ["y"]),
    ]
    device = fake(fakes.SecondDevice, ops={"Neg", "Add"})
    assert_close(
        open_session(make_model(nodes, {"x": X}), [device, NUMPY]).run(None, {"x": X}), [abs(X) + X]
    )
    assert count(device, "upload") == 2  # x and b


def test_values_are_freed_after_their_last_use():
    born, alive = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in born))
        born.append(weakref.ref(result := x + 1))
        return result

    schedule = Schedule(
        ["v0"], {}, [Instruction(step, [f"v{n}"], [f"v{n + 1}"]) for n in range(5)], ["v5"]
    )
    assert_close(schedule([X], RunContext()), [X + 5])
    assert alive == [0, 1, 1, 1, 1]


def test_fixed_shapes_are_compiled_at_first_call_and_variants_are_bounded():
    provider = fake(fakes.FixedShapes)
    session = open_session(chain("Neg"), [provider, NUMPY])
    assert count(provider, "compile") == 0
    for rows in (1, 2, 1, 3, 1, 2):
        x = np.repeat(X, rows, 0)
        assert_close(session.run(None, {"x": x}), [-x])
    assert [shapes[0][0] for name, shapes in provider.events if name == "compile"] == [1, 2, 3, 2]
    assert count(provider, "close") == 2


def test_a_static_model_is_compiled_at_load():
    provider = fake(fakes.FixedShapes)
    open_session(chain("Neg", shape=(1, 3)), [provider])
    assert count(provider, "compile") == 1


def test_an_input_that_decides_a_shape_is_fixed_too():
    inputs = {"x": (np.float32, [6]), "to": (np.int64, [2])}
    model = make_model([make_node("Reshape", ["x", "to"], ["y"])], inputs)
    session, x = (
        open_session(model, [fake(fakes.FixedShapes)], strict=True),
        np.arange(6, dtype="f"),
    )
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert_close(session.run(None, {"x": x, "to": np.array(shape)}), [x.reshape(shape)])


def test_a_variant_that_is_refused_runs_on_the_next_provider():
    session = open_session(chain("Neg"), [fake(fakes.FixedShapes), NUMPY])
    assert_close(session.run(None, {"x": X[:0]}), [X[:0]])
    assert layout(session) == [("NumPy", ["Neg"])]
    assert session.explain().declined[0].reason == "an input is empty"


def test_unknown_ranks_wait_for_a_call_but_sizes_stay_free():
    provider = fake(fakes.KnownRanks)
    session = open_session(chain("Neg", shape=None), [provider])
    for x in (X, X.T, X[0]):
        assert_close(session.run(None, {"x": x}), [-x])
    assert [s for name, s in provider.events if name == "compile"] == [[(None, None)], [(None,)]]


def test_variants_are_not_closed_under_concurrent_calls():
    session = open_session(chain("Neg", "Abs"), [fake(fakes.FixedShapes, max_variants=1)])

    def call(number):
        x = np.repeat(X, 1 + number % 3, 0) * number
        assert_close(session.run(None, {"x": x}), [abs(x)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(100)))


@pytest.mark.parametrize(
    ("blames", "expected"),
    [
        (False, [("NumPy", ["Neg", "Relu", "Abs"])]),
        (True, [("Failing", ["Neg"]), ("NumPy", ["Relu"]), ("Failing", ["Abs"])]),
    ],
)
def test_a_failed_compilation_falls_back_with_a_warning(blames, expected):
    with pytest.warns(errors.FallbackWarning, match="out of registers"):
        session = open_session(
            chain("Neg", "Relu", "Abs"), [fake(fakes.FailingCompiler, blames=blames), NUMPY]
        )
    assert layout(session) == expected
    assert "out of registers" in session.explain().declined[0].reason
    assert_close(session.run(None, {"x": X}), [np.maximum(-X, 0)])


def test_a_late_compilation_may_fail_too():
    session = open_session(
        chain("Relu"), [fake(fakes.FailingCompiler, needs=fakes.Needs.SHAPES), NUMPY]
    )
    with pytest.warns(errors.FallbackWarning, match="out of registers"):
        assert_close(session.run(None, {"x": X}), [np.maximum(X, 0)])


def test_a_failed_compilation_is_an_error_in_strict_mode():
    with pytest.raises(errors.Fail, match="out of registers"):
        open_session(chain("Relu"), [fakes.FailingCompiler], strict=True)


def test_a_providers_own_bug_is_not_hidden_by_fallback():
    with pytest.raises(ZeroDivisionError):
        open_session(chain("Neg"), [fake(compile=lambda *_: 1 / 0), NUMPY])


def test_a_declined_call_runs_on_the_next_provider_and_warns_once():
    session = open_session(chain("Neg"), [fake(fakes.Picky), NUMPY])
    with pytest.warns(errors.FallbackWarning, match="over 100"):
        assert_close(session.run(None, {"x": X * 1000}), [-1000 * X])
    with warnings.catch_warnings(action="error"):
        assert_close(session.run(None, {"x": X * 2000}), [-2000 * X])
        assert_close(session.run(None, {"x": X}), [-X])
    assert layout(session) == [("Picky", ["Neg"])]
    assert [entry.reason for entry in session.explain().declined] == ["a value is over 100"]


def test_a_declined_call_is_an_error_in_strict_mode_which_still_names_bad_input():
    model = make_model(
        [make_node("Gather", ["w", "i"], ["y"], name="pick")],
        {"i": np.int64([0])},
        None,
        {"w": np.arange(200)},
    )
    session = open_session(model, [fakes.Picky], strict=True)
    with pytest.raises(errors.Fail, match="over 100"):
        session.run(None, {"i": np.int64([150])})
    with pytest.raises(errors.InvalidArgument, match="'pick'"):
        session.run(None, {"i": np.int64([250])})
    assert_close(session.run(None, {"i": np.int64([5])}), [np.int64([5])])


def test_dropping_a_session_closes_its_executables_without_the_garbage_collector():
    provider = fake()
    gc.disable()
    try:
        open_session(chain("Neg"), [provider]).run(None, {"x": X})
        assert count(provider, "close") == 1
    finally:
        gc.enable()


def test_a_report_keeps_control_characters_off_the_terminal():
    model = chain("Neg")
    model.graph.node[0].name = "a\x1b[2J\nb"
    text = str(open_session(model, [fake(ops=()), NUMPY]).explain())
    assert "\x1b" not in text and r"a\x1b[2J\nb" in text
