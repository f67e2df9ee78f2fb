"""The benchmark models on NumPy alone, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from benchmarks import models
from ortcore.testing import run_model
from tests.plugins.numpy.one_node import NUMPY


def error(name, path):
    """The largest difference, relative to the largest output."""
    feed = models.feed(name, length=16)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(str(path), options).run(None, feed)[0]
    found = run_model(path, feed, [(NUMPY, {"num_of_threads": 1})], strict=True)[0]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return np.abs(found - expected).max() / np.abs(expected).max()


def test_minilm(minilm):
    assert error("minilm", minilm) < 1e-5


def test_quantized_minilm(minilm_int8):
    # One activation that rounds to the next code moves the result this much. ONNX Runtime differs
    # from itself by 3% when its optimizations are on.
    assert error("minilm-int8", minilm_int8) < 0.03


@pytest.mark.parametrize("name", sorted(models.EXPORTED))
def test_exported_model(exported, name):
    assert error(name, exported(name)) < 1e-5
