import copy
import json
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore import InferenceSession, OrtValue, RunOptions, SessionOptions
from tests.core.api.support import CPU, NUMPY, W, X, matmul, parse
from tests.core.fakes import Fake, count, fake, layout


class Labelled(InferenceSession):
    def __init__(self, model, label):
        super().__init__(model, providers=[NUMPY])
        self.label = label


def test_provider_options_may_come_apart_from_the_names():
    session = InferenceSession(matmul(), None, [fake(), CPU], [{"level": "3"}, {}])
    assert session.get_providers() == [Fake.name, CPU]
    assert session.get_provider_options()[Fake.name]["level"] == "3"
    with pytest.raises(ValueError, match="a dict for each"):
        InferenceSession(matmul(), None, [NUMPY, CPU], [{}])


def test_providers_in_the_place_of_options_are_pointed_out():
    with pytest.raises(TypeError, match="providers="):
        InferenceSession(matmul(), [CPU])


@pytest.mark.parametrize("text", [NUMPY, json.dumps([[NUMPY, {}]])])
def test_the_environment_replaces_what_the_program_asked_for(monkeypatch, text):
    monkeypatch.setenv("ORTCORE_PROVIDERS", text)
    session = InferenceSession(matmul(), providers=[fake()])
    assert session.get_providers() == [NUMPY, CPU]
    session.set_providers([fake()])
    assert session.get_providers() == [NUMPY, CPU]


def test_what_a_session_returns_is_the_callers_to_edit():
    session = InferenceSession(matmul(), providers=[NUMPY])
    session.get_inputs()[0].shape.clear()
    session.get_providers().clear()
    session.get_modelmeta().custom_metadata_map["new"] = "entry"
    ortcore.get_available_providers().clear()
    assert session.get_inputs()[0].shape == ["n", 4]
    assert session.get_providers() == [NUMPY, CPU]
    assert not session.get_modelmeta().custom_metadata_map
    assert ortcore.get_available_providers()[-1] == CPU


def test_set_providers_needs_no_file_and_closes_the_old_engine(tmp_path):
    path, first = tmp_path / "model.onnx", fake()
    onnx.save(matmul(), path)
    session = InferenceSession(path, providers=[first])
    path.unlink()
    session.set_providers([NUMPY])
    assert count(first, "close") == 1
    assert layout(session) == [("NumPy", ["MatMul"])]
    assert session._model_path == str(path)
    assert_array_equal(session.run([], {"x": X})[0], X @ W)


def test_a_failed_set_providers_changes_nothing():
    session = InferenceSession(matmul(), providers=[fake()])
    with pytest.raises(ortcore.InvalidArgument):
        session.set_providers([(NUMPY, {"unknown": 1})])
    assert session.get_providers() == [Fake.name, CPU]
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)


@pytest.mark.parametrize("dropped", [False, True])
def test_an_engine_closes_only_after_its_running_call(dropped):
    entered, release, results = threading.Event(), threading.Event(), queue.Queue()

    def execute(self, inner, inputs, run):
        entered.set()
        release.wait(60)
        return inner(inputs, run)

    slow = fake(execute=execute, close=lambda self: results.put("closed"))
    session = InferenceSession(matmul(), providers=[slow])
    session.run_async(None, {"x": X}, lambda outputs, *_: results.put(outputs), None)
    assert entered.wait(60)
    if dropped:
        del session
    else:
        session.set_providers([NUMPY])
    assert not count(slow, "close")
    release.set()
    assert_array_equal(results.get(timeout=60)[0], X @ W)
    assert results.get(timeout=60) == "closed"


def broken_device():
    def execute(self, inner, inputs, run):
        raise ortcore.EPFail("the device was reset")

    return fake(execute=execute)


def test_a_device_that_fails_gives_way_to_the_cpu_with_a_warning():
    session = InferenceSession(matmul(), providers=[broken_device()])
    with pytest.warns(ortcore.FallbackWarning, match="was reset"):
        assert_array_equal(session.run(None, {"x": X})[0], X @ W)
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize("how", ["method", "keyword", "entry"])
def test_that_fallback_can_be_forbidden(how):
    options = SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(how == "entry")))
    allowed = int(how != "keyword")
    session = InferenceSession(matmul(), options, [broken_device()], enable_fallback=allowed)
    if how == "method":
        session.disable_fallback()
    with pytest.raises(ortcore.EPFail):
        session.run(None, {"x": X})


def test_run_async_reports_outputs_and_errors():
    session, calls = InferenceSession(matmul(), providers=[NUMPY]), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *given: calls.put(given), "good")
    outputs, data, error = calls.get(timeout=60)
    assert (data, error) == ("good", "")
    assert_array_equal(outputs[0], X @ W)
    session.run_async(None, {"x": X[0]}, lambda *given: calls.put(given), "bad")
    outputs, data, error = calls.get(timeout=60)
    assert (outputs, data) == ([], "bad") and "rank" in error


def test_config_entries_reach_the_provider():
    seen = []

    def execute(self, inner, inputs, run):
        seen.append(dict(run.config))
        return inner(inputs, run)

    session, options = InferenceSession(matmul(), providers=[fake(execute=execute)]), RunOptions()
    options.add_run_config_entry("mode", "quick")
    session.run(None, {"x": X}, options)
    session.set_ep_dynamic_options({"mode": "calm", "power": "low"})
    session.run(None, {"x": X})
    session.run(None, {"x": X}, options)
    assert [tuple(config.values()) for config in seen] == [
        ("quick",),
        ("calm", "low"),
        ("quick", "low"),
    ]


def test_assignments_name_the_true_providers():
    model = parse("g (float[2] x) => (float[2] y) { [first] a = Relu(x) [second] y = Exp(a) }")
    session = InferenceSession(model, providers=[fake(ops={"Relu"}), NUMPY])
    parts = session.get_provider_graph_assignment_info()
    assert [(part.ep_name, [node.name for node in part.get_nodes()]) for part in parts] == [
        (Fake.name, ["first"]),
        (NUMPY, ["second"]),
    ]
    assert session.get_input_epdevices()[0].ep_name == Fake.name


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_subclass_keeps_its_class_and_attributes_when_cloned(clone):
    twin = clone(Labelled(matmul().SerializeToString(), "mine"))
    assert (type(twin), twin.label, twin.get_providers()) == (Labelled, "mine", [NUMPY, CPU])
    assert_array_equal(twin.run(None, {"x": X})[0], X @ W)


def test_a_pickle_carries_the_model_and_the_options(tmp_path):
    model, path = matmul(), tmp_path / "model.onnx"
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))
    onnx.helper.set_model_props(model, {"kind": "test"})
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    options = SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(2 * W))
    data = pickle.dumps(InferenceSession(path, options, [NUMPY]))
    for file in list(tmp_path.iterdir()):
        file.unlink()
    twin = pickle.loads(data)
    assert twin.get_session_options().intra_op_num_threads == 1
    assert twin.get_inputs()[0].shape == [3, 4]
    assert twin.get_modelmeta().custom_metadata_map == {"kind": "test"}
    assert_array_equal(twin.run(None, {"x": X})[0], X @ (2 * W))
    assert_array_equal(twin.run(None, {"x": X, "w": -W})[0], X @ -W)


@pytest.mark.parametrize("ended", [True, False])
def test_a_profile_is_written_once_when_ended_or_dropped(tmp_path, ended):
    options = SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, tmp_path / "trace"
    session = InferenceSession(matmul(), options, [NUMPY])
    session.run(None, {"x": X})
    session.set_providers([NUMPY])
    session.run(None, {"x": X})
    assert session.get_profiling_start_time_ns() > 0
    if ended:
        assert Path(session.end_profiling()).parent == tmp_path
    del session
    (file,) = tmp_path.iterdir()
    assert [event["name"] for event in json.loads(file.read_text())].count("model_run") == 2


def test_a_custom_operator_serves_only_the_sessions_that_register_it():
    @ortcore.custom_op("org.example", "Twice")
    def twice(x):
        return 2 * x

    model, options = (
        parse("g (float[2] x) => (float[2] y) { y = org.example.Twice(x) }"),
        SessionOptions(),
    )
    model.opset_import.add(domain="org.example", version=1)
    options.register_custom_op(twice)
    assert InferenceSession(model, options, [NUMPY]).run(None, {"x": [1, 2]})[0].tolist() == [2, 4]
    with pytest.raises(ortcore.InvalidGraph, match="Twice"):
        InferenceSession(model, providers=[NUMPY])


def test_model_compiler_warns_or_fails_when_nothing_compiles(tmp_path):
    path, options = tmp_path / "model.onnx", SessionOptions()
    onnx.save(matmul(), path)
    options.add_provider(NUMPY, {})
    with pytest.warns(ortcore.OrtcoreWarning, match="No nodes were compiled"):
        ortcore.ModelCompiler(options, path).compile_to_file()
    session = InferenceSession(tmp_path / "model_ctx.onnx", options)
    assert_array_equal(session.run(None, {"x": X})[0], np.matmul(X, W))
    flags = ortcore.OrtCompileApiFlags
    with pytest.raises(ortcore.Fail, match="No nodes"):
        ortcore.ModelCompiler(
            options, path, flags=flags.ERROR_IF_NO_NODES_COMPILED
        ).compile_to_bytes()
    with pytest.raises(ortcore.Fail, match="exists"):
        ortcore.ModelCompiler(
            options, path, flags=flags.ERROR_IF_OUTPUT_FILE_EXISTS
        ).compile_to_file()
