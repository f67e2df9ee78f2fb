"""ONNX Runtime's own operators: real optimized models, refusals, and bad input."""

import logging

import numpy as np
import onnx
import pytest
from onnx import helper

from benchmarks import models
from ortcore import errors
from ortcore.testing import assert_close, make_model, run_model

NUMPY = ["NumPyExecutionProvider"]
RANDOM = np.random.default_rng(0)


def run(op_type, *inputs, outputs=1, **attributes):
    feed = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    names = [f"x{n}" if x is not None else "" for n, x in enumerate(inputs)]
    results = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(
        op_type, names, results, "subject", domain="com.microsoft", **attributes
    )
    return run_model(make_model([node], feed), feed, NUMPY)


def real(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def onnxruntime():
    return pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def optimized(onnxruntime, minilm):
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    model = optimize_by_fusion(onnx.load(minilm), "bert", num_heads=12, hidden_size=384).model
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def both_answers(onnxruntime, model, *expected_operators):
    assert set(expected_operators) <= {node.op_type for node in model.graph.node}
    feed = models.feed("minilm", batch=2, length=12)
    feed["attention_mask"][1, 7:] = 0
    data = model.SerializeToString()
    peer = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return run_model(data, feed, NUMPY)[0], peer.run(None, feed)[0]


def test_optimized_minilm(onnxruntime, optimized):
    fused = "Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"
    assert_close(*both_answers(onnxruntime, optimized, *fused), rtol=1e-4, atol=2e-5)


def test_optimized_minilm_in_int8(onnxruntime, optimized, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(optimized, source)
    quantize_dynamic(source, target, reduce_range=True, extra_options={"DefaultTensorType": 1})
    fused = "QAttention", "QEmbedLayerNormalization"
    ours, theirs = both_answers(onnxruntime, onnx.load(target), *fused)
    # A code that rounds the other way is amplified by the layers after it.
    assert np.vdot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.998


def test_minilm_in_four_bits(onnxruntime, minilm, caplog):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    caplog.set_level(logging.ERROR)
    model = onnx.version_converter.convert_version(onnx.load(minilm), 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    answers = both_answers(
        onnxruntime, quantizer.model.model, "MatMulNBits", "GatherBlockQuantized"
    )
    assert_close(*answers, rtol=1e-4, atol=2e-5)


def test_the_domain_need_not_be_imported():
    x = np.float32([0, 9])
    model = make_model([helper.make_node("Gelu", ["x"], ["y"], domain="com.microsoft")], {"x": x})
    del model.opset_import[0]
    assert [entry.domain for entry in model.opset_import] == [""]
    assert_close(run_model(model, {"x": x}, NUMPY), [x])


def test_packed_inputs_mean_the_same_as_separate_ones():
    """ONNX Runtime has these forms only on a GPU."""
    packed = real(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, part].reshape(2, 3, 8) for part in range(3))
    expected = run("MultiHeadAttention", q, k, v, num_heads=2)
    assert_close(run("MultiHeadAttention", packed, num_heads=2), expected)
    assert_close(run("MultiHeadAttention", q, packed[:, :, :, 1:], num_heads=2), expected)


def test_decoding_token_by_token_equals_one_prompt():
    q, (k, v), angles = real(1, 4, 32), real(2, 1, 4, 16), real(4, 4)
    form = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}

    def step(start, end, cache):
        new = (x[:, start:end] for x in (q, k, v))
        lengths = np.int32([end - 1]), np.int32(end)
        return run(
            "GroupQueryAttention", *new, *cache, *lengths, np.cos(angles), np.sin(angles), **form
        )

    whole, cache = step(0, 4, [None, None]), np.zeros((2, 1, 2, 0, 8), np.float32)
    for token in range(4):
        y, *cache = step(token, token + 1, cache)
        assert_close(y, whole[0][:, token : token + 1])
    assert_close(cache, whole[1:])


def test_each_weight_takes_the_scale_of_its_group():
    groups = RANDOM.integers(0, 2, 32).astype(np.int32)
    ones, scales = np.full((1, 2, 8), 0x99, np.uint8), np.float32([[3, 5]])
    [y] = run(
        "MatMulNBits", np.eye(32, dtype="f"), ones, scales, None, groups, K=32, N=1, block_size=16
    )
    assert_close(y, scales.T[groups])


ATTENTION = (real(1, 2, 4), real(4, 12), real(12))
GROUPED = (real(1, 1, 24), None, None, None, None)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "reason"),
    [
        ("Attention", ATTENTION, {"num_heads": 1, "do_rotary": 1}, "do_rotary=1"),
        ("Attention", ATTENTION, {"num_heads": 1, "novelty": 1}, "no attribute 'novelty'"),
        ("Attention", (*ATTENTION, np.ones((1, 1, 2, 2), "i")), {"num_heads": 1}, "rank 4"),
        ("FusedGemm", (real(2, 2), real(2, 2)), {"activation": "Cube"}, "'Cube'"),
        (
            "GroupQueryAttention",
            (*GROUPED, np.int32([0]), np.int32(1)),
            {"num_heads": 1, "kv_num_heads": 1, "k_quant_type": "PER_TENSOR"},
            "k_quant_type",
        ),
    ],
)
def test_an_unsupported_form_is_refused_with_its_reason(op_type, inputs, attributes, reason):
    with pytest.raises(errors.NotImplemented, match=f"(?s)'subject'.*{reason}"):
        run(op_type, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "reason"),
    [
        ("MoE", (real(2),), {}, "unknown operator"),
        ("Gelu", (real(2), real(2)), {}, "2 inputs of at most 1"),
        ("Gelu", (real(2),), {"outputs": 2}, "2 outputs of at most 1"),
        ("Attention", ATTENTION[:1], {"num_heads": 1}, "lacks input 1"),
        ("Attention", ATTENTION, {"num_heads": 3}, "3 equal parts"),
    ],
)
def test_an_unknown_or_malformed_node_fails_to_load(op_type, inputs, attributes, reason):
    with pytest.raises(errors.InvalidGraph, match=f"com.microsoft.{op_type} node .*{reason}"):
        run(op_type, *inputs, **attributes)


@pytest.mark.parametrize("index", [-1, 5])
def test_a_token_outside_the_vocabulary_is_an_error(index):
    tables = real(5, 4), real(3, 4), None, real(4), real(4)
    with pytest.raises(errors.InvalidArgument, match=f"'subject'.*input_ids holds {index}"):
        run("EmbedLayerNormalization", np.int32([[index]]), None, *tables)


@pytest.mark.parametrize("last", [-1, 1, 7])
def test_a_length_that_the_cache_does_not_hold_is_an_error(last):
    with pytest.raises(errors.InvalidArgument, match=r"'subject'.*seqlens_k"):
        run(
            "GroupQueryAttention",
            *GROUPED,
            np.int32([last]),
            np.int32(2),
            num_heads=1,
            kv_num_heads=1,
        )
