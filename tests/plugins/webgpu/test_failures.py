"""Each way in which there is no device to be had, or it stops working, has a plain message."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.errors import EPFail, Fail, FallbackWarning, InvalidArgument
from ortcore.testing import make_model, open_session
from ortcore_webgpu import availability, self_check
from ortcore_webgpu.device import adapters
from ortcore_webgpu.options import WebGpuOptions
from ortcore_webgpu.planning import plan
from tests.plugins.webgpu.support import WEBGPU, open_strictly, provider

FEED = {"x": np.float32([1, -2])}
MODEL = make_model([make_node("Neg", "x", "y")], FEED)
PRELUDE = f"""
import os, sys, warnings, numpy as np, ortcore
model, feed = {MODEL.SerializeToString()!r}, {{"x": np.float32([1, -2])}}
"""


def python(code, **variables):
    """What it prints, and its warnings."""
    command, env = [sys.executable, "-c", PRELUDE + code], {**os.environ, **variables}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def offer(monkeypatch, *kinds):
    info = [{"adapter_type": kind, "device": kind, "backend_type": "Vulkan"} for kind in kinds]
    monkeypatch.setattr(adapters, "adapters", lambda: [SimpleNamespace(info=i) for i in info])
    monkeypatch.setattr(availability, "why_unavailable", lambda: None)


@pytest.mark.parametrize(
    ("kinds", "options", "reason"),
    [
        ([], {}, "no driver offers a GPU. Install"),
        (["CPU"], {}, "software adapter.*allow_software_adapter"),
        (["DiscreteGPU", "CPU"], {"deviceId": "1"}, "software adapter"),
    ],
)
def test_without_a_gpu_the_session_warns_and_runs_on_the_cpu(monkeypatch, kinds, options, reason):
    offer(monkeypatch, *kinds)
    with pytest.warns(FallbackWarning, match=reason):
        session = open_session(MODEL, [(WEBGPU, options)])
    assert session.run(None, FEED)[0].tolist() == [-1, 2]


def test_a_gpu_that_does_not_exist_is_an_error(monkeypatch):
    offer(monkeypatch, "DiscreteGPU")
    with pytest.raises(InvalidArgument, match=r"no GPU 3: 0 is DiscreteGPU \(Vulkan\)"):
        open_session(MODEL, [(WEBGPU, {"deviceId": "3"})])


def test_low_power_is_the_integrated_gpu(monkeypatch):
    offer(monkeypatch, "DiscreteGPU", "IntegratedGPU")
    assert adapters.choose_adapter(WebGpuOptions()) == 0
    assert adapters.choose_adapter(WebGpuOptions(powerPreference="low-power")) == 1


@pytest.mark.parametrize("name", ["Dml", "ROCM", "MIGraphX"])
def test_asking_for_another_runtimes_provider_names_this_one(name):
    with pytest.warns(
        FallbackWarning, match=f"{name}ExecutionProvider is not available.*ask for {WEBGPU}"
    ):
        open_session(MODEL, [f"{name}ExecutionProvider"])


def test_a_machine_without_a_gpu_does_not_list_it(monkeypatch):
    monkeypatch.setattr(availability, "why_unavailable", lambda: None)
    monkeypatch.setattr(availability, "sys", SimpleNamespace(platform="linux"))
    for files, is_listed in (((), False), ((__file__,), True)):
        monkeypatch.setattr(availability, "_DEVICE_FILES", files)
        assert (WEBGPU in ortcore.get_available_providers()) == is_listed


def test_a_program_that_does_not_ask_for_it_starts_nothing():
    code = """
ortcore.get_available_providers(), ortcore.get_device()
ortcore.InferenceSession(model, providers=["NumPyExecutionProvider"]).run(None, feed)
print(sorted(name for name in sys.modules if name.startswith(("wgpu", "ortcore_webgpu."))))
"""
    loaded = [f"ortcore_webgpu.{name}" for name in ("availability", "options", "provider")]
    assert python(code).strip() == str(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="it hides the drivers from Vulkan's loader")
def test_a_loader_that_finds_no_driver(driver, tmp_path):
    code = f"print(ortcore.InferenceSession(model, providers=[{provider()}]).run(None, feed))"
    output = python(code, VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert "no driver offers a GPU" in output and "[-1.,  2.]" in output


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_is_told_and_its_parent_goes_on(driver):
    code = f"""
session = ortcore.InferenceSession(model, providers=[{provider()}])
value = ortcore.OrtValue.ortvalue_from_numpy(feed["x"], "webgpu")
session.run(None, feed)
if not os.fork():
    for call in (value.numpy, lambda: session.run(None, feed)):
        try:
            call()
        except ortcore.errors.OrtcoreError as error:
            print("error:", error)
    print("child:", ortcore.InferenceSession(model, providers=[{provider()}]).run(None, feed))
    sys.exit()
print("status:", os.wait()[1], "parent:", session.run(None, feed)[0])
"""
    output = python(code)
    assert "cannot be used: this process was forked" in output
    assert "was in use when this process was forked" in output
    assert "child: [array([-1.,  2.]" in output and "status: 0 parent: [-1.  2.]" in output


@pytest.fixture
def own_device(driver, monkeypatch):
    """One that no other test shares."""
    monkeypatch.setattr(adapters, "_gpus", {})
    return adapters.open_gpu(0, is_baseline=False)


def test_a_lost_device_moves_its_sessions_to_the_cpu_and_is_replaced(own_device):
    strict, lenient = open_strictly(MODEL), open_session(MODEL, [provider()])
    value = ortcore.OrtValue.ortvalue_from_numpy(FEED["x"], "webgpu")
    for session in (strict, lenient):
        session.run(None, FEED)
    own_device.device.destroy()
    with pytest.raises(EPFail, match="was lost"):
        strict.run(None, FEED)
    with pytest.raises(EPFail, match="was lost"):
        value.numpy()
    with pytest.warns(FallbackWarning, match="was lost"):
        assert lenient.run(None, FEED)[0].tolist() == [-1, 2]
    assert open_strictly(MODEL).run(None, FEED)[0].tolist() == [-1, 2]


def test_a_lack_of_memory_fails_one_call(own_device, monkeypatch):
    import wgpu

    def create_buffer(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    session = open_session(MODEL, [provider()])
    with monkeypatch.context() as patch, pytest.raises(Fail, match="out of memory"):
        patch.setattr(own_device.device, "create_buffer", create_buffer)
        session.run(None, FEED)
    assert session.run(None, FEED)[0].tolist() == [-1, 2] and WEBGPU in session.get_providers()


def test_a_bad_command_is_an_error_and_not_the_end_of_the_process(driver, monkeypatch):
    session = open_strictly(MODEL)
    monkeypatch.setattr(plan, "grid_of", lambda groups: (2**31, 1))
    with pytest.raises(EPFail, match=r"failed.*dispatch"):
        session.run(None, FEED)
    monkeypatch.undo()
    assert open_strictly(MODEL).run(None, FEED)[0].tolist() == [-1, 2]


def test_a_device_that_loses_nan_is_refused(own_device, monkeypatch):
    monkeypatch.setattr(self_check, "_is_right", lambda gpu: False)
    with pytest.raises(EPFail, match="loses NaN"):
        open_strictly(MODEL)


def test_the_baseline_has_no_feature_and_lavapipe_has_all(driver):
    open_strictly(MODEL)
    baseline, full = (adapters.open_gpu(0, is_baseline=each) for each in (True, False))
    assert not any(baseline.features) and not baseline.device.features & {"shader-f16", "subgroup"}
    assert baseline.device.limits["max-storage-buffers-per-shader-stage"] == 8
    assert all(full.features) or "llvmpipe" not in full.name
