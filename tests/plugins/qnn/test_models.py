"""Whole models. The images and sentences are small, because the simulator is slow."""

import numpy as np
import onnx
import pytest

from benchmarks import models
from tests.plugins.qnn.oracle import cpu_outputs, quantized
from tests.plugins.qnn.support import on_qnn, open_qnn, quietly


def cosine(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@pytest.mark.parametrize("form", ["float", "qdq"])
def test_resnet_is_one_partition_with_the_same_top_class(exported, tmp_path, form):
    model = onnx.load(exported("resnet50"))
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_value = 64
    del model.graph.value_info[:]
    feed = {name: image[..., :64, :64] for name, image in models.feed("resnet50").items()}
    if form == "qdq":
        onnx.save(model, tmp_path / "float.onnx")
        model = quantized(tmp_path / "float.onnx", [feed], "QUInt8", "QInt8", per_channel=True)
    session = open_qnn(model, strict=True)
    (actual,), (expected,) = session.run(None, feed), cpu_outputs(model, feed)
    assert len(session.explain().partitions) == 1
    assert actual.argmax() == expected.argmax()
    assert cosine(actual, expected) > 0.999


def test_minilm_runs_whole_with_padding(minilm):
    feed = models.feed("minilm", 1, 8)
    feed["attention_mask"][:, 6:] = 0
    session = open_qnn(minilm, strict=True)
    (actual,) = quietly(session.run, None, feed)
    (operators,) = on_qnn(session)
    assert (operators.count("MatMul"), operators.count("Softmax")) == (48, 6)
    assert cosine(actual, cpu_outputs(str(minilm), feed)[0]).min() > 0.999
