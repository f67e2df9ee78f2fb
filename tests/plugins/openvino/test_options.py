import json
import os
import subprocess
import sys

import numpy as np
import pytest

import ortcore
from ortcore.errors import InvalidArgument
from ortcore.testing import open_session
from ortcore_openvino import sdk
from ortcore_openvino.options import OpenVINOOptions
from ortcore_openvino.provider import OpenVINOProvider
from tests.plugins.openvino.support import (
    OPENVINO,
    Nodes,
    floats,
    notes,
    relative_error,
    session_for,
)

X, W = floats(32, 64), floats(64, 64, seed=1) / 8


def two_products():
    g = Nodes()
    g.MatMul(g.MatMul("x", W, name="first"), W, name="second")
    return g.model({"x": X})


def error(**options):
    (y,) = session_for(two_products(), **options).run(None, {"x": X})
    return relative_error(y, X.astype(np.float64) @ W @ W)


def cpu_has(precision):
    return precision in sdk.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@pytest.fixture
def properties(monkeypatch):
    """What OpenVINO reports of the model that it compiled last."""
    models, kind = [], type(sdk.core())
    compile_model = kind.compile_model

    def recording(*arguments):
        models.append(compile_model(*arguments))
        return models[-1]

    monkeypatch.setattr(kind, "compile_model", recording)
    return lambda name: models[-1].get_property(name)


@pytest.mark.parametrize("device", ["CPU", "cpu", "CPU_FP32", "AUTO:CPU", "HETERO:CPU"])
def test_float32_is_exact(device):
    assert error(device_type=device) < 1e-6


def test_the_older_form_sets_the_precision():
    options = OpenVINOOptions(device_type="GPU.1_FP16")
    assert (options.device_type, options.precision) == ("GPU.1", "FP16")


@pytest.mark.parametrize("device", ["GPU.7", "AUTO:GPU.7,CPU", "TPU", "HETERO"])
def test_an_absent_device_is_an_error_that_lists_those_present(device):
    with pytest.raises(InvalidArgument, match=r"Devices present: .*CPU"):
        session_for(two_products(), strict=False, device_type=device)


def test_chosen_nodes_stay_in_float32():
    if not cpu_has("BF16"):
        pytest.skip("this CPU lacks bfloat16")
    assert 1e-4 < error(precision="BF16") < 2e-2
    assert 1e-4 < error(precision="BF16", fp32_nodes="first") < 2e-2
    assert error(precision="BF16", fp32_nodes="first,second") < 1e-6
    assert error(precision="BF16", fp32_ops="MatMul") < 1e-6
    assert "BF16" in [each.get("precision") for each in OpenVINOProvider.tunings()]


def test_a_precision_that_the_cpu_lacks_is_never_replaced_by_a_coarser_one():
    if cpu_has("FP16"):
        pytest.skip("this CPU has float16")
    assert error(precision="FP16") < 1e-6
    assert "lacks FP16" in notes(session_for(two_products(), precision="FP16"))


def test_threads_and_properties_reach_openvino(properties, tmp_path):
    session_for(two_products(), num_of_threads="1")
    assert properties("INFERENCE_NUM_THREADS") == 1
    config = {"CPU": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"}, "GPU": {"IGNORED": "1"}}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    for given in (config, json.dumps(config), path, str(path)):
        session_for(two_products(), load_config=given)
        assert properties("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "INT4"}, "FP32, FP16, BF16"),
        ({"num_streams": 0}, "at least 1"),
        ({"int8_ops": "Conv"}, "MatMul and Gemm, not .Conv."),
        ({"num_of_threads": -1}, "negative"),
        ({"load_config": "{broken"}, "JSON"),
        ({"load_config": {"CPU": 1}}, "map devices"),
        ({"load_config": {"CPU": {"NO_SUCH": "1"}}}, "NO_SUCH.*NUM_STREAMS"),
        ({"load_config": {"CPU": {"NUM_STREAMS": "many"}}}, "many"),
    ],
)
def test_a_bad_option_names_the_cause(options, message):
    with pytest.raises(InvalidArgument, match=message):
        session_for(two_products(), strict=False, **options)


@pytest.mark.parametrize(
    ("options", "provider"),
    [
        ({}, "NativeExecutionProvider"),
        ({"num_of_threads": 1}, "NativeExecutionProvider"),
        ({"precision": "FP32", "num_of_threads": 1}, OPENVINO),
    ],
)
def test_its_own_options_select_it_for_the_cpu_provider(options, provider):
    session = open_session(two_products(), [("CPUExecutionProvider", options)])
    assert [part.provider for part in session.explain().partitions] == [provider]


@pytest.mark.parametrize("providers", [None, [(OPENVINO, {"exclude_ops": "Relu"})]])
def test_default_providers_save_with_it_and_open_what_it_saved(providers, tmp_path):
    g, weights, x = Nodes(), floats(8, 8), floats(2, 8)
    g.Relu(g.MatMul("x", weights))
    saved = tmp_path / "saved.onnx"
    options = ortcore.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(saved))
    ortcore.InferenceSession(g.model({"x": x}).SerializeToString(), options, providers)
    session = ortcore.InferenceSession(saved)
    assert session.explain().partitions[0].provider == OPENVINO
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.maximum(x @ weights, 0), 1e-4)


def test_openvino_is_imported_late_and_with_telemetry_off():
    program = (
        "import os, sys, ortcore_openvino, ortcore_openvino.claims\n"
        "assert 'openvino' not in sys.modules\n"
        "sys.modules['openvino'] = object()\n"
        "ortcore_openvino.sdk.openvino()\n"
        "assert os.environ['OPENVINO_TELEMETRY_OPTOUT'] == '1'\n"
    )
    environment = {k: v for k, v in os.environ.items() if k != "OPENVINO_TELEMETRY_OPTOUT"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
