"""Options, and what users are told when the provider cannot start or go on."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.errors import EPFail, Fail, FallbackWarning, InvalidArgument
from ortcore.testing import make_model, open_session
from ortcore_cuda.native import driver
from tests.plugins.cuda.support import CUDA, random

CPU = "CPUExecutionProvider"
MODEL = make_model([make_node("Neg", ["x"], ["y"])], {"x": (np.float32, [None])})

# What ONNX Runtime 1.32 takes, with its defaults.
ONNX_RUNTIME_OPTIONS = {
    "gpu_mem_limit": "18446744073709551615",
    "arena_extend_strategy": "kNextPowerOfTwo",
    "cudnn_conv_algo_search": "EXHAUSTIVE",
    "min_num_runs_before_cuda_graph_capture": "2",
    "external_data_loader_reading_threads": "4",
    **dict.fromkeys(("do_copy_in_default_stream", "cudnn_conv_use_max_workspace"), "1"),
    **dict.fromkeys(("use_tf32", "enable_cudnn"), "1"),
    **dict.fromkeys(("device_id", "has_user_compute_stream", "user_compute_stream"), "0"),
    **dict.fromkeys(("enable_cuda_graph", "prefer_nhwc", "fuse_conv_bias", "sdpa_kernel"), "0"),
    **dict.fromkeys(("cudnn_conv1d_pad_to_nc1d", "use_ep_level_unified_stream"), "0"),
    **{f"tunable_op_{name}": "0" for name in ("enable", "tuning_enable", "max_tuning_duration_ms")},
    **{f"gpu_external_{name}": "0" for name in ("alloc", "free", "empty_cache")},
    "enable_skip_layer_norm_strict_mode": "0",
}


def test_onnx_runtimes_options_are_taken_and_only_inexact_ones_have_other_defaults(machine):
    given = open_session(MODEL, [(CUDA, ONNX_RUNTIME_OPTIONS)]).get_provider_options()[CUDA]
    default = open_session(MODEL, [CUDA]).get_provider_options()[CUDA]
    assert given.items() >= ONNX_RUNTIME_OPTIONS.items()
    assert [name for name in given if given[name] != default[name]] == [
        "use_tf32",
        "cudnn_conv_algo_search",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_id": 2}, "device_id is 2, but CUDA sees 2 GPUs"),
        ({"device_id": -1}, "device_id is -1"),
        ({"gpu_mem_limit": 0}, "gpu_mem_limit is 0"),
        ({"cudnn_conv_algo_search": "FAST"}, "one of EXHAUSTIVE, HEURISTIC, DEFAULT"),
    ],
)
def test_a_bad_option_is_named(machine, options, message):
    with pytest.raises(InvalidArgument, match=message):
        open_session(MODEL, [(CUDA, options)])


def test_tensorrt_warns_and_the_next_provider_is_used(machine):
    with pytest.warns(FallbackWarning, match="TensorrtExecutionProvider is not available"):
        session = open_session(
            MODEL, [("TensorrtExecutionProvider", {"trt_fp16_enable": True}), CUDA]
        )
    assert session.get_providers() == [CUDA, CPU]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"driver_version": 0}, "no NVIDIA driver"),
        ({"driver_version": 12040}, "supports CUDA 12.4, which is too old.* 580 .*`cuda12` extra"),
        ({"driver_version": 11080, "needed_cuda": 12}, "too old. Install version 525"),
        ({"capability": 70}, r"compute capability 7\.0, and 7\.5 or more"),
        ({"start_error": 100}, "finds no GPU"),
        ({"start_error": 999}, "CUDA did not start"),
    ],
)
def test_without_a_usable_driver_the_cpu_runs_the_model(machine, state, message):
    vars(machine).update(state)
    with pytest.warns(FallbackWarning, match=message):
        session = open_session(MODEL, [CUDA])
    assert session.get_providers() == [CPU]


def test_cupy_for_cuda_12_runs_on_a_driver_for_cuda_12(machine):
    machine.driver_version, machine.needed_cuda = 12000, 12
    assert open_session(MODEL, [CUDA], strict=True).run(None, {"x": random(3)})[0].shape == (3,)


@pytest.mark.parametrize(("name", "title"), [("cublasLt", "cuBLASLt"), ("cudnn", "cuDNN")])
def test_a_missing_library_is_named_with_its_cure(machine, name, title):
    del machine.libraries[name]
    with pytest.warns(FallbackWarning, match=f"{title} cannot be loaded.*`cuda12` extra") as caught:
        assert open_session(MODEL, [CUDA]).get_providers() == [CPU]
    assert "\n" not in str(caught[0].message)


def test_cudnn_is_not_needed_if_it_is_turned_off(machine):
    del machine.libraries["cudnn"]
    assert open_session(MODEL, [(CUDA, {"enable_cudnn": 0})]).get_providers() == [CUDA, CPU]


@pytest.mark.parametrize("is_limit", [False, True])
def test_running_out_of_memory_is_said_plainly_and_spoils_nothing(machine, is_limit):
    machine.capacity = 2**30 if is_limit else 6000
    session = open_session(MODEL, [(CUDA, {"gpu_mem_limit": 6000} if is_limit else {})])
    cure = "raise gpu_mem_limit from 6,000" if is_limit else "free the GPU's memory"
    with pytest.raises(Fail, match=f"GPU 0 .* is out of memory: 4,000 more bytes .*{cure}"):
        session.run(None, {"x": random(1000)})
    np.testing.assert_array_equal(session.run(None, {"x": random(10)})[0], -random(10))


def test_a_failed_device_is_an_error_of_the_provider(machine):
    session = open_session(MODEL, [CUDA], strict=True)
    session.disable_fallback()
    machine.failing["launch"] = True
    with pytest.raises(EPFail, match=r"GPU 0 .* failed: CUDA_ERROR_LAUNCH_FAILED"):
        session.run(None, {"x": random(3)})


def test_listing_providers_does_not_start_cuda(machine, monkeypatch):
    monkeypatch.delattr("cupy.cuda")
    assert CUDA in ortcore.get_available_providers()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert CUDA not in ortcore.get_available_providers()


def test_this_machine_without_a_driver_shows_no_traceback():
    if driver.version():
        pytest.skip("this machine has an NVIDIA driver")
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")
    program = f"""
import os; os.environ["ORTCORE_PLUGINS"] = "cuda"
import sys, ortcore
providers = ["{CUDA}", "NumPyExecutionProvider"]
ortcore.InferenceSession(sys.stdin.buffer.read(), providers=providers)
print("{CUDA}" in ortcore.get_available_providers(), "cupy" in sys.modules)"""
    done = subprocess.run(
        [sys.executable, "-c", program], input=MODEL.SerializeToString(), capture_output=True
    )
    assert done.stdout.split() == [b"False", b"False"]
    assert b"no NVIDIA driver" in done.stderr
    assert b"Traceback" not in done.stderr
