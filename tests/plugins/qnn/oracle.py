"""ONNX Runtime as the tests' oracle, and its quantizer."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

onnxruntime = pytest.importorskip("onnxruntime")


def cpu_outputs(model, feed):
    """Unoptimised, so that quantized operators are computed as the standard defines them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)


def encoding(array, dtype):
    """A scale and zero point that cover the array and 0."""
    limits, low, high = np.iinfo(dtype), array.min(initial=0), array.max(initial=0)
    scale = np.float32(max(high - low, 1e-3) / (limits.max - limits.min))
    return np.asarray(scale), np.asarray(np.rint(limits.min - low / scale), dtype)


def quantized(path, feeds, activations="QUInt8", weights="QUInt8", **options):
    """The model in QDQ form, by ONNX Runtime's quantizer."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "quantized.onnx")
        types = {"activation_type": QuantType[activations], "weight_type": QuantType[weights]}
        quantize_static(path, target, Reader(), **types, **options)
        return onnx.load(target)
