"""Shapes, options and failures, as on a Mac."""

import itertools
import tempfile
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.errors import EPFail, Fail, FallbackWarning, InvalidArgument, OrtcoreWarning
from ortcore.testing import assert_close, make_model
from ortcore_coreml import sdk
from tests.plugins.coreml.mac import NAME, pretend
from tests.plugins.coreml.support import WEIGHTS, layer, one_node, random, reasons, run, session

pytestmark = pytest.mark.usefixtures("mac")


def check(opened, rows):
    x = random(rows, 4)
    assert_close(opened.run(None, {"x": x})[0], np.tanh(x @ WEIGHTS))


@pytest.fixture
def loads(stand_in, monkeypatch):
    """The compute units and the hints of each load."""
    seen, load = [], stand_in.__init__

    def spy(self, path, units, function, hints, asset):
        seen.append((units, hints))
        load(self, path, units, function, hints, asset)

    monkeypatch.setattr(stand_in, "__init__", spy)
    return seen


@pytest.mark.parametrize(("how", "count"), [("ranges", 1), ("specialize", 3)])
def test_dynamic_shapes(how, count, conversions):
    opened = session(layer(), dynamic_shapes=how)
    for rows in (1, 3, 200, 3):
        check(opened, rows)
    assert len(conversions) == count


@pytest.mark.parametrize("options", [{"batch_range": "2:4"}, {"ranges": '{"rows": [2, 4]}'}])
def test_a_size_beyond_its_range_goes_to_the_next_provider(options):
    opened = session(layer(), strict=False, **options)
    check(opened, 4)
    assert not reasons(opened)
    with pytest.warns(FallbackWarning, match="range of 2 to 4"):
        check(opened, 5)


def test_a_node_that_needs_sizes_has_its_partition_specialised(conversions):
    model = one_node("Pad", {"x": (np.float32, ["n"])}, {"pads": [1, 1]}, mode="wrap")
    opened = session(model)
    assert not conversions
    assert opened.run(None, {"x": np.float32([1, 2, 3])})[0].tolist() == [3, 1, 2, 3, 1]


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("opset", "cut"),
    [
        (21, make_node("Slice", ["x", "two", "end"], ["s"])),
        # ONNX infers no size for this form when a bound is past the axis.
        (9, make_node("Slice", ["x"], ["s"], starts=[2], ends=[2**62])),
    ],
)
def test_an_empty_value_within_the_partition_never_reaches_core_ml(opset, cut):
    nodes, bounds = [cut, make_node("Exp", ["s"], ["y"])], {"two": [2], "end": [2**62]}
    model = make_model(nodes, {"x": (np.float32, ["n"])}, None, bounds, opset=opset)
    opened = session(model, strict=False)
    assert opened.run(None, {"x": np.zeros(3, np.float32)})[0].tolist() == [1]
    assert not reasons(opened)
    assert opened.run(None, {"x": np.zeros(2, np.float32)})[0].shape == (0,)
    assert "empty" in reasons(opened)


def test_sizes_that_disagree_within_a_definition_name_the_node():
    model = one_node("RMSNormalization", {"x": (np.float32, [2, "n"])}, {"g": random(4)}, opset=23)
    opened = session(model)
    assert opened.run(None, {"x": random(2, 4)})[0].shape == (2, 4)
    with pytest.raises(InvalidArgument, match="subject"):
        opened.run(None, {"x": random(2, 3)})


def test_an_input_of_unknown_rank():
    x = random(2, 3)
    assert_close(run(one_node("Neg", {"x": (np.float32, None)}), {"x": x}), -x)


def test_names_that_coremltools_would_change_or_confuse():
    names = ["a.b", "a/b", "a_b", "tensor", "1x", "faults", "add_0", "_0_0"]
    nodes = [make_node("Add", ["état", "état"], [names[0]])]
    nodes += [make_node("Add", [a, "état"], [b]) for a, b in itertools.pairwise(names)]
    feed = {"état": np.array(1)}
    outputs = session(make_model(nodes, feed, names)).run(None, feed)
    assert_close(outputs, [np.array(n) for n in range(2, 10)])


@pytest.mark.parametrize(
    ("options", "units"),
    [
        ({}, "ALL"),
        ({"MLComputeUnits": "CPUOnly"}, "CPU_ONLY"),
        ({"MLComputeUnits": "CPUAndNeuralEngine"}, "CPU_AND_NE"),
        ({"flags": "COREML_FLAG_CREATE_MLPROGRAM|COREML_FLAG_USE_CPU_AND_GPU"}, "CPU_AND_GPU"),
        ({"flags": 0x11}, "CPU_ONLY"),
    ],
)
def test_compute_units_reach_core_ml(options, units, loads):
    session(layer(1), **options)
    assert loads == [(units, {})]


def test_hints_reach_core_ml_where_it_has_them(loads, monkeypatch):
    options = {
        "SpecializationStrategy": "FastPrediction",
        "AllowLowPrecisionAccumulationOnGPU": "1",
    }
    session(layer(1), **options)
    pretend(monkeypatch, version=14)
    with pytest.warns(OrtcoreWarning, match="no effect before macOS 15"):
        check(session(layer(1), **options), 1)
    hints = {
        "specializationStrategy": "FastPrediction",
        "allowLowPrecisionAccumulationOnGPU": "True",
    }
    assert loads == [("ALL", hints), ("ALL", {})]


def test_a_flexible_float16_program_may_use_the_neural_engine(stand_in, monkeypatch):
    models, predict = [], stand_in.predict
    monkeypatch.setattr(stand_in, "predict", lambda *a: models.append(a[0]) or predict(*a))
    run(layer(), {"x": random(2, 4)}, precision="FP16")
    assert [model.may_use_neural_engine for model in models] == [True]


@pytest.mark.parametrize("options", [{}, {"precision": "FP16", "MLComputeUnits": "CPUAndGPU"}])
def test_other_flexible_programs_keep_their_quick_reshapes(options, loads):
    session(layer(), **options)
    assert [hints for _, hints in loads] == [{}]


@pytest.mark.parametrize(
    "options",
    [
        {"MLComputeUnits": "GPU"},
        {"flags": "COREML_FLAG_FAST"},
        {"flags": "0x21"},
        {"batch_range": "0:4"},
        {"size_range": "8:4"},
        {"ranges": {"rows": 7}},
    ],
)
def test_a_bad_option_is_an_error(options):
    with pytest.raises(InvalidArgument, match=NAME):
        session(layer(), **options)


def test_a_flag_may_ask_for_a_neural_engine(stand_in, monkeypatch):
    from coremltools.models.compute_device import MLComputeDevice, MLNeuralEngineComputeDevice

    flags, devices = "COREML_FLAG_ONLY_ENABLE_DEVICE_WITH_ANE", []
    monkeypatch.setattr(MLComputeDevice, "get_all_compute_devices", lambda: devices)
    with pytest.raises(EPFail, match="Neural Engine"):
        session(layer(1), flags=flags)
    devices.append(MLNeuralEngineComputeDevice.__new__(MLNeuralEngineComputeDevice))
    check(session(layer(1), flags=flags), 1)


def test_the_compute_plan_is_logged(stand_in, monkeypatch, caplog):
    from coremltools.models import compute_device, compute_plan

    gpu = compute_device.MLGPUComputeDevice.__new__(compute_device.MLGPUComputeDevice)
    plan = mock.create_autospec(compute_plan.MLComputePlan, instance=True)
    tanh = compute_plan.MLModelStructureProgramOperation({}, "tanh", [], [], None)
    block = compute_plan.MLModelStructureProgramBlock([], [tanh], [])
    functions = {"main": compute_plan.MLModelStructureProgramFunction([], block)}
    plan.model_structure.program = compute_plan.MLModelStructureProgram(functions)
    usage = compute_plan.MLComputePlanDeviceUsage(gpu, [gpu])
    plan.get_compute_device_usage_for_mlprogram_operation.return_value = usage
    monkeypatch.setattr(compute_plan.MLComputePlan, "load_from_path", lambda path, units: plan)
    session(layer(1), ProfileComputePlan="1")
    assert "1 tanh on MLGPUComputeDevice" in caplog.text


def test_neural_network_format_is_answered_with_a_program():
    with pytest.warns(OrtcoreWarning, match="always writes ML Programs"):
        check(session(layer(1), ModelFormat="NeuralNetwork"), 1)


@pytest.mark.parametrize(
    "options",
    [{"RequireStaticInputShapes": "1"}, {"flags": "COREML_FLAG_ONLY_ALLOW_STATIC_INPUT_SHAPES"}],
)
def test_static_shapes_may_be_required(options):
    check(session(layer(2), **options), 2)
    assert "RequireStaticInputShapes" in reasons(session(layer(), strict=False, **options))


@pytest.mark.parametrize("enabled", [False, True])
def test_bodies_are_taken_only_if_asked(enabled):
    x = random(2)
    branch = make_model([make_node("Exp", ["x"], ["e"])], {}, {"e": x}).graph
    other = make_model([make_node("Sin", ["x"], ["s"])], {}, {"s": x}).graph
    node = make_node("If", ["c"], ["y"], then_branch=branch, else_branch=other)
    feed = {"c": np.array(True), "x": x}
    opened = session(make_model([node], feed), strict=False, EnableOnSubgraphs=enabled)
    assert_close(opened.run(None, feed)[0], np.exp(x))
    assert (NAME in {part.provider for part in opened.explain().partitions}) == enabled
    assert ("EnableOnSubgraphs" in reasons(opened)) != enabled


def test_a_shape_that_depends_on_the_data_is_left_to_others():
    nodes = [
        make_node("ArgMax", ["x"], ["at"], axis=1, keepdims=0),
        make_node("Slice", ["x", "zero", "at", "one"], ["y"]),
    ]
    feed = {"x": np.float32([[5, 1, 2]])}
    model = make_model(nodes, feed, None, {"zero": [0], "one": [1]})
    with pytest.warns(FallbackWarning, match="depends on the data"):
        assert session(model, strict=False).run(None, feed)[0].shape == (1, 0)


@pytest.mark.parametrize("step", ["compileModel", "__init__", "predict"])
def test_a_failure_of_core_ml_falls_back(step, stand_in, monkeypatch):
    def fail(*_):
        raise RuntimeError("Error in building plan")

    monkeypatch.setattr(stand_in, step, fail)
    with pytest.warns(FallbackWarning, match="Error in building plan"):
        check(session(layer(), strict=False), 2)
    with pytest.raises(Fail, match="Error in building plan"):
        check(session(layer()), 2)


def test_no_temporary_files_outlive_the_session(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    opened = session(layer())
    check(opened, 2)
    assert list(tmp_path.iterdir())
    opened._engine.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("version", "reason"), [(None, "only on macOS"), (13, "needs macOS 14")])
def test_elsewhere_it_is_unavailable_and_says_why(version, reason, monkeypatch):
    assert NAME in ortcore.get_available_providers()
    monkeypatch.setattr(sdk, "macos_version", lambda: version)
    assert NAME not in ortcore.get_available_providers()
    with pytest.warns(FallbackWarning, match=reason):
        check(session(layer(), strict=False), 2)


def test_without_coremltools_it_names_the_extra(monkeypatch):
    monkeypatch.setattr(sdk, "is_installed", lambda: False)
    with pytest.raises(EPFail, match="`coreml` extra"):
        session(layer())


def test_sizes_are_not_computed_in_float16():
    nodes = [
        make_node("Shape", ["x"], ["size"]),
        make_node("Cast", ["size"], ["real"], to=onnx.TensorProto.FLOAT),
        make_node("Cast", ["real"], ["again"], to=onnx.TensorProto.INT64),
        make_node("Expand", ["one", "again"], ["ones"]),
        make_node("Add", ["x", "ones"], ["y"]),
    ]
    model = make_model(nodes, {"x": (np.float32, ["n"])}, None, {"one": np.float32([1])})
    y = run(model, {"x": np.zeros(2049, np.float32)}, precision="FP16", batch_range="1:4096")
    assert y.tolist() == [1] * 2049
