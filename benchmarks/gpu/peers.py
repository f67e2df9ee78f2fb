"""What ortcore is timed beside: ONNX Runtime's provider of the same name."""

import functools
import os


def _on_cuda(onnxruntime, model, name, precision, rehearses):
    if name not in onnxruntime.get_available_providers():
        raise RuntimeError("onnxruntime is not the GPU build")
    onnxruntime.preload_dlls()
    options = {"use_tf32": int(precision == "TF32")}
    return onnxruntime.InferenceSession(model, providers=[(name, options)])


@functools.cache
def _register_webgpu(onnxruntime):
    import onnxruntime_ep_webgpu

    onnxruntime.register_execution_provider_library(
        "webgpu", onnxruntime_ep_webgpu.get_library_path()
    )


def _on_webgpu(onnxruntime, model, name, precision, rehearses):
    if rehearses:
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    _register_webgpu(onnxruntime)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices[:1], {"powerPreference": "high-performance"})
    return onnxruntime.InferenceSession(model, options)


def onnx_runtime(backend, model, precision, rehearses):
    """The peer's name, and its session."""
    import onnxruntime

    name, start = backend.provider.name, _on_cuda if backend.key == "cuda" else _on_webgpu
    onnxruntime.set_default_logger_severity(3)
    session = start(onnxruntime, model, name, precision, rehearses)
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
