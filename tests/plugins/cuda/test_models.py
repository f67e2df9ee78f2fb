"""Whole models: wholly claimed, right, fused, and with copies only at their edges."""

import numpy as np
import pytest

from benchmarks import models
from benchmarks.gpu.architectures import ARCHITECTURES
from benchmarks.gpu.as_onnx import to_onnx
from ortcore.testing import open_session, run_model
from tests.plugins.cuda.support import CUDA, NUMPY, assert_near


def check(machine, model, feed):
    """Returns what one call launches."""
    options = {"enable_cuda_graph": True}
    session = open_session(model, [(CUDA, options)], strict=True)
    assert [part.provider for part in session.explain().partitions] == [CUDA]
    (expected,) = run_model(model, feed, [NUMPY])
    counts = []
    for _ in range(3):
        assert_near(session.run(None, feed)[0], expected, tolerance=2e-5)
        counts.append(machine.counts())
    _, launched, replayed = counts
    for call in (launched, replayed):
        assert (call.pop("upload"), call.pop("download")) == (len(feed), 1)
        assert call.pop("device copy") == len(feed) + 1
        # The one wait is at the end, for the flag that reports a bad token.
        assert call.pop("wait", 0) == ("input_ids" in feed)
    assert replayed == {"capture": 1, "graph": 1}
    return launched


def padded_text(name):
    feed = models.feed(name, 2, 9)
    feed["attention_mask"][1, 6:] = 0
    return feed


def test_minilm(machine, minilm):
    launched = check(machine, minilm, padded_text("minilm"))
    # For each layer: four products, attention, GELU and two normalisations.
    assert launched == {
        "matmul (cuBLASLt)+bias": 24,
        "attention": 6,
        "layer_norm": 13,
        "gather": 3,
        "elementwise": 6 + 2,
    }


@pytest.fixture(params=["exported", "seeded"])
def model_named(request, exported):
    """Exporting needs PyTorch, so the seeded architecture stands in wherever that was not done."""

    def find(name):
        if request.param == "exported":
            return exported(name)
        if models.exported_path(name).exists():
            pytest.skip(f"the exported {name} is tested instead")
        return to_onnx(ARCHITECTURES[name]()).SerializeToString()

    return find


def test_resnet50(machine, model_named):
    launched = check(machine, model_named("resnet50"), models.feed("resnet50"))
    assert (launched["conv (cuDNN)"], launched["pool"]) == (53, 1)
    # One kernel adds the bias and any residual before each of the 49 ReLUs.
    assert launched.total() == 53 + 49 + 3


def test_distilgpt2(machine, model_named):
    launched = check(machine, model_named("distilgpt2"), padded_text("distilgpt2"))
    assert (launched["attention"], launched["layer_norm"]) == (6, 13)
    assert launched.total() <= 6 * 8 + 16


def test_a_quantized_model_runs_partly_on_borrowed_kernels(machine, minilm_int8):
    feed = padded_text("minilm")
    (actual,) = run_model(minilm_int8, feed, [CUDA], strict=True)
    (exact,) = run_model(minilm_int8, feed, [NUMPY])
    # One rounding that goes the other way moves every later quantization.
    assert np.linalg.norm(actual - exact) < 0.1 * np.linalg.norm(exact)
