"""What ortcore is timed beside: ONNX Runtime's provider of the same name."""

import functools
import os

import onnxruntime


@functools.cache
def _webgpu_device():
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [d for d in onnxruntime.get_ep_devices() if d.ep_name == plugin.get_ep_name()][:1]


def webgpu_options(allow_software_adapter):
    """Session options for ONNX Runtime's WebGPU provider, or an ImportError."""
    if allow_software_adapter:
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(_webgpu_device(), {"powerPreference": "high-performance"})
    options.log_severity_level = 3
    return options


def onnx_runtime(backend, model, precision, rehearses):
    """The peer's name, and its session."""
    name = backend.provider.name
    if backend.key == "webgpu":
        session = onnxruntime.InferenceSession(model, webgpu_options(rehearses))
    elif name in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()
        options = {"use_tf32": int(precision == "TF32")}
        session = onnxruntime.InferenceSession(model, providers=[(name, options)])
    else:
        raise RuntimeError("onnxruntime is not the GPU build")
    if session.get_providers()[0] != name:
        raise RuntimeError(f"ONNX Runtime's {name} did not start")
    session.disable_fallback()
    return f"ONNX Runtime {onnxruntime.__version__}", session


def first_that_runs(peers):
    """Each of `peers` gives a name and a function that it has tried. Or else why none runs."""
    reasons = []
    for peer in peers:
        try:
            return peer()
        except Exception as error:
            reasons.append(f"{error!s:.80}")
    return f"none ({'; '.join(reasons)})", None
