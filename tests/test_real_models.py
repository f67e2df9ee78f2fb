"""The benchmark models give ONNX Runtime's answers, whole or cut."""

import onnxruntime
import pytest

from benchmarks import models
from ortcore.testing import open_session, run_model
from ortcore_cli.tools.error import relative_error

NATIVE, OPENVINO, NUMPY = (f"{name}ExecutionProvider" for name in ("Native", "OpenVINO", "NumPy"))
EXCLUDED = {"minilm": "Softmax", "resnet50": "Add", "vit": "Softmax", "distilgpt2": "Softmax"}
FINER = {"fuse_dynamic_quantization": True}


def partitions(session):
    return [part.provider for part in session.explain().partitions]


@pytest.mark.parametrize("name", EXCLUDED)
def test_a_float_model_on_each_provider_and_cut_across_both(name, minilm, exported):
    pytest.importorskip("openvino")
    path, feed = minilm if name == "minilm" else exported(name), models.feed(name, 1, 12)
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    placements = []
    for providers in (None, [NUMPY], [(OPENVINO, {"exclude_ops": EXCLUDED[name]})]):
        session = open_session(path, providers)
        assert relative_error(session.run(None, feed), expected) < 1e-4
        placements.append(partitions(session))
    default, alone, cut = placements
    assert (default, alone, set(cut)) == ([NATIVE], [NUMPY], {OPENVINO, NUMPY})
    assert name != "minilm" or cut.count(OPENVINO) <= 7


@pytest.mark.parametrize(
    ("providers", "is_as_written"),
    [
        (None, True),
        ([OPENVINO], True),
        ([NUMPY], True),
        ([(OPENVINO, FINER)], False),
        ([(OPENVINO, FINER | {"exclude_ops": "Softmax"})], False),
    ],
)
def test_int8_minilm_is_as_near_the_float_model_as_in_onnx_runtime(
    providers, is_as_written, minilm, minilm_int8
):
    """Its rounding is chaotic, so even the same arithmetic in another order lands elsewhere."""
    pytest.importorskip("openvino")
    feed = models.feed("minilm", 4, 32)
    original, peer = (
        onnxruntime.InferenceSession(p).run(None, feed) for p in (minilm, minilm_int8)
    )
    allowed = relative_error(peer, original) * (1.1 if is_as_written else 1)
    assert relative_error(run_model(minilm_int8, feed, providers), original) <= allowed
