import logging

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore import InferenceSession, OrtValue, SessionOptions
from ortcore.api.environment import PROCESS
from tests.core.api.support import CPU, NUMPY, W, X, matmul, parse
from tests.core.fakes import Fake, fake


@pytest.fixture(autouse=True)
def restore_the_process(monkeypatch):
    for name, value in vars(PROCESS).items():
        monkeypatch.setattr(PROCESS, name, value)
    yield
    ortcore.set_default_logger_callback(None)
    logging.getLogger("ortcore").setLevel(logging.NOTSET)


def context_given(options):
    contexts = []

    def compile(self, part, context):
        contexts.append(context)
        return Fake.compile(self, part, context)

    InferenceSession(matmul(), options, [fake(compile=compile), NUMPY])
    return contexts[0]


def test_thread_counts_and_entries_reach_providers():
    options = SessionOptions()
    options.intra_op_num_threads = np.int64(3)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    context = context_given(options)
    assert (context.threads, context.shared_threads) == (3, False)
    assert context.config == {"session.intra_op.allow_spinning": "0"}


def test_sessions_may_share_one_pool():
    options = SessionOptions()
    options.intra_op_num_threads, options.use_per_session_threads = 3, False
    ortcore.set_global_thread_pool_sizes(2, 1)
    context = context_given(options)
    assert (context.threads, context.shared_threads) == (2, True)


def test_options_are_read_back_as_they_were_when_the_session_opened():
    options = SessionOptions()
    options.execution_mode = ortcore.ExecutionMode.ORT_PARALLEL
    options.enable_mem_pattern = 0
    options.add_session_config_entry("key", "then")
    session = InferenceSession(matmul(), options, [NUMPY])
    options.enable_mem_pattern = True
    options.add_session_config_entry("key", "now")
    kept = session.get_session_options()
    assert str(kept.execution_mode) == "ExecutionMode.ORT_PARALLEL"
    assert (kept.enable_mem_pattern, kept.get_session_config_entry("key")) == (False, "then")


@pytest.mark.parametrize(("by", "key"), [("name", "n"), ("denotation", "data_Batch")])
def test_a_free_dimension_may_be_fixed(by, key):
    model, options = matmul(), SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 3)
    session = InferenceSession(model, options, [NUMPY])
    assert [arg.shape for arg in session.get_inputs() + session.get_outputs()] == [[3, 4], [3, 2]]
    with pytest.raises(ortcore.InvalidArgument, match="Expected: 3"):
        session.run(None, {"x": X[:2]})


def test_an_added_initializer_must_fit():
    options = SessionOptions()
    options.add_initializer("w", OrtValue.ortvalue_from_numpy(W.T))
    with pytest.raises(ortcore.InvalidArgument, match="'w'"):
        InferenceSession(matmul(), options, [NUMPY])


@pytest.mark.parametrize("way", ["values", "buffers", "folder"])
def test_external_data_for_a_model_given_as_bytes(tmp_path, way):
    path, options = tmp_path / "model.onnx", SessionOptions()
    onnx.save(matmul(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    if way == "values":
        options.add_external_initializers(["w"], [OrtValue.ortvalue_from_numpy(W)])
    elif way == "buffers":
        options.add_external_initializers_from_files_in_memory(["./w.bin"], [W], [W.nbytes])
    else:
        entry = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(entry, str(tmp_path))
    session = InferenceSession(path.read_bytes(), options, [NUMPY])
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)


def test_the_optimized_model_is_valid_and_folded(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) <float a = {3}> { b = Mul(a, a) y = Add(x, b) }")
    options = SessionOptions()
    options.optimized_model_filepath = tmp_path / "small.onnx"
    InferenceSession(model, options, [NUMPY])
    onnx.checker.check_model(options.optimized_model_filepath, full_check=True)
    assert [n.op_type for n in onnx.load(options.optimized_model_filepath).graph.node] == ["Add"]
    session = InferenceSession(options.optimized_model_filepath, providers=[NUMPY])
    assert session.run(None, {"x": [1]})[0].tolist() == [10]


def test_a_sessions_severity_overrules_the_default(caplog):
    options = SessionOptions()
    InferenceSession(matmul(), options, [NUMPY])
    assert not caplog.records
    options.log_severity_level, options.logid = 1, "talker"
    InferenceSession(matmul(), options, [NUMPY])
    assert [r.name for r in caplog.records if "1 MatMul" in r.getMessage()] == ["ortcore.talker"]
    caplog.clear()
    ortcore.set_default_logger_severity(0)
    options.log_severity_level = 3
    InferenceSession(matmul(), options, [NUMPY])
    assert not caplog.records


def test_messages_may_go_to_a_callback():
    calls = []
    ortcore.set_default_logger_callback(lambda *given: calls.append(given), 1)
    InferenceSession(matmul(), providers=[NUMPY])
    assert [given[0] for given in calls if "1 MatMul" in given[4]] == [1]


def test_set_seed_makes_random_operators_repeat():
    model = parse("""g (float[64] x) => (float[64] a, float[64] b) {
        a = RandomNormalLike(x) b = RandomNormalLike(x) }""")

    def draw(seed):
        ortcore.set_seed(seed)
        return InferenceSession(model, providers=[NUMPY]).run(None, {"x": np.zeros(64, "f")})

    first = draw(1)
    assert_array_equal(first, draw(1))
    assert not np.array_equal(first, draw(2)) and not np.array_equal(*first)


def test_a_load_may_be_cancelled():
    options = SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(ortcore.ModelLoadCanceled):
        InferenceSession(matmul(), options)


@pytest.mark.parametrize("way", ["devices", "policy", "delegate"])
def test_providers_may_be_chosen_through_the_options(install, way):
    npu, options = install(fake(hardware="NPU")), SessionOptions()

    def ours(devices, *_):
        return [device for device in devices if device.ep_name == npu.name]

    assert not options.has_providers()
    if way == "devices":
        ortcore.register_execution_provider_library(npu.name, "vendor.so")
        options.add_provider_for_devices(ours(ortcore.get_ep_devices()), {"level": "2"})
    elif way == "policy":
        options.set_provider_selection_policy(ortcore.OrtExecutionProviderDevicePolicy.PREFER_NPU)
    else:
        options.set_provider_selection_policy_delegate(ours)
    assert options.has_providers()
    assert npu.name in InferenceSession(matmul(), options).get_providers()
    assert InferenceSession(matmul(), options, [NUMPY]).get_providers() == [NUMPY, CPU]


def test_get_device_sees_a_gpu_provider(install, monkeypatch):
    monkeypatch.setenv("ORTCORE_PLUGINS", Fake.name)
    assert ortcore.get_device() == "CPU"
    install(fake(hardware="GPU"))
    assert ortcore.get_device() == "GPU"


def test_a_library_for_onnx_runtime_is_not_taken_silently():
    with pytest.warns(ortcore.OrtcoreWarning, match=r"vendor\.so is not loaded"):
        ortcore.register_execution_provider_library("VendorExecutionProvider", "vendor.so")
    with pytest.raises(NotImplementedError, match="custom_op"):
        SessionOptions().register_custom_ops_library("operators.so")


def configured(text):
    model = matmul()
    onnx.helper.set_model_props(model, {"ort_config": text})
    return model


def test_options_stored_in_a_model_count_only_on_request(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stored = '"intra_op_num_threads": 3, "enable_profiling": 1, "optimized_model_filepath": "x"'
    model, given = configured(f'{{"session_options": {{{stored}}}}}'), SessionOptions()

    def threads(**keywords):
        session = InferenceSession(model, given, [NUMPY], **keywords)
        return session.get_session_options().intra_op_num_threads, bool(session.end_profiling())

    assert (threads(), threads(read_config_from_model=1)) == ((0, False), (3, True))
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    assert (threads(), threads(read_config_from_model=0)) == ((3, True), (0, False))
    assert given.intra_op_num_threads == 0 and not (tmp_path / "x").exists()


@pytest.mark.parametrize("text", ["{", "[]", '{"session_options": {"execution_mode": 2}}'])
def test_bad_stored_options_are_named(text):
    with pytest.raises(ortcore.InvalidArgument, match="ort_config"):
        InferenceSession(configured(text), providers=[NUMPY], read_config_from_model=1)
