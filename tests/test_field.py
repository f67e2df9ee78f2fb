"""The race of benchmarks/field, on made-up workloads."""

import math
import os
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from benchmarks.field import builders, tables, workloads
from benchmarks.field.race import Schedule, race
from benchmarks.field.tasks import Calls, Generation, Runtime, Workload
from benchmarks.field.weights import product_weights
from benchmarks.field.workloads import caches
from benchmarks.turns import ONNXRUNTIME, ORTCORE

BRIEF = Schedule(turns=1, turn_seconds=0, warm_up_seconds=0)


class Negation(Calls):
    """On ortcore, `spoil` gets each answer and the number of those before it."""

    def __init__(self, runtime, model, *, spoil):
        super().__init__(runtime.open(model), [{"x": np.arange(4, dtype=np.float32)}])
        self.spoil, self.runs = spoil if runtime.name == ORTCORE else untouched, -1

    def run(self):
        self.runs += 1
        return self.spoil(super().run(), self.runs)


def untouched(answer, runs):
    return answer


def last_digit_once(answer, runs):
    return np.nextafter(answer, 9) if runs == 1 else answer


def doubled_and_unlike_other_processes(answer, runs):
    return 2 * answer + np.float32(1e-30) * os.getpid()


@pytest.mark.parametrize(
    ("spoil", "faults"),
    [
        (untouched, []),
        (last_digit_once, ["drifts"]),
        (doubled_and_unlike_other_processes, ["drifts", "wrong"]),
    ],
)
def test_the_race_reports_faulty_answers(tmp_path, spoil, faults):
    pytest.importorskip("onnxruntime")
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    workload = Workload("negation", partial(Negation, spoil=spoil), ("model.onnx",))
    result = race(workload, tmp_path, ["NumPyExecutionProvider"], BRIEF)
    assert result.faults == faults
    assert all(0 < ratio < math.inf for ratio in result.ratios().values())
    assert 1e7 < result.ours.peak_bytes < 1e10
    line = tables.ratios_line(tables.Row("made up", workload.name, result))
    assert [fault for fault in ("drifts", "wrong") if fault in line] == faults


class Chain(Generation):
    """Three tokens. After token 0, tokens 1 and 2 nearly tie."""

    LOGITS = np.array([[0, 5, 4.75], [0, 5, 0], [5, 0, 0]])

    def generate(self, choose):
        tokens = [0]
        for _ in range(3):
            tokens.append(choose(self.LOGITS[tokens[-1]]))
        return tokens[1:]


@pytest.mark.parametrize(
    ("tokens", "error"),
    [([1, 1, 1], 0), ([2, 0, 1], 0.25), ([1, 1, 2], 5), ([1, 1], math.inf), ([1] * 4, math.inf)],
)
def test_tokens_are_judged_by_the_logits_that_follow_from_them(tokens, error):
    assert Chain().error(np.array(tokens), Chain().run()) == error


DECODER = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (float[1, n, 16] x, int32[1] last, int32 total,
   float[1, 1, p, 16] past_key_values_key, float[1, 1, p, 16] past_key_values_value)
=> (float[1, n, 16] logits, float[1, 1, t, 16] present_key, float[1, 1, t, 16] present_value) {
    logits, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 1, kv_num_heads = 1>
        (x, x, x, past_key_values_key, past_key_values_value, last, total)
}"""


@pytest.mark.parametrize("name", [ONNXRUNTIME, ORTCORE])
@pytest.mark.parametrize(
    "kind", [caches.Arrays, caches.Bound, caches.SharedBuffer, caches.stateful]
)
def test_every_cache_attends_to_the_positions_so_far(tmp_path, name, kind):
    pytest.importorskip(name)
    onnx.save(onnx.parser.parse_model(DECODER), tmp_path / "model.onnx")
    runtime = Runtime(name, ["NumPyExecutionProvider"])
    cache = kind(runtime, runtime.open(tmp_path / "model.onnx"), 1, 16)
    x = np.random.default_rng(0).standard_normal((1, 5, 16), np.float32) / 2

    def check(start, end):
        lengths = {"last": np.array([end - 1], np.int32), "total": np.array(end, np.int32)}
        got = cache.step({"x": x[:, start:end], **lengths})[0, -1]
        seen = x[0, :end].astype(np.float64)
        weights = np.exp(seen @ seen[-1] / 4)
        np.testing.assert_allclose(got, weights @ seen / weights.sum(), atol=1e-5)

    for _ in range(2):
        cache.clear()
        check(0, 3)
        cache.mark()
        check(3, 4)
        check(4, 5)
        if cache.can_rewind:
            cache.rewind()
            check(3, 4)


def test_only_the_weights_of_products_are_counted(tmp_path):
    arrays = {
        "table": np.zeros((100, 32), np.float32),
        "plain": np.zeros((32, 64), np.float32),
        "packed": np.zeros((8, 2, 16), np.uint8),
        "scales": np.zeros((8, 2), np.float32),
    }
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["a"]),
        helper.make_node("MatMul", ["a", "plain"], ["b"]),
        helper.make_node("MatMulNBits", ["b", "packed", "scales"], ["c"], K=64, N=8, bits=4),
        helper.make_node("MatMul", ["c", "c"], ["d"]),
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], weights)), tmp_path / "m")
    assert product_weights(tmp_path / "m") == (32 * 64 + 64 * 8, 32 * 64 * 4 + 256 + 64)


def test_every_file_has_a_builder():
    files = {name for _, workload in workloads.select(None) for name in workload.files}
    assert files and files <= set(builders.BUILDERS)


def test_a_file_is_built_once_and_never_left_half_written(tmp_path, monkeypatch):
    attempts = []

    def build(out, have):
        attempts.append(out)
        (out / "family/file").write_text(f"attempt {len(attempts)}")
        if len(attempts) == 1:
            raise OSError("interrupted")

    monkeypatch.setitem(builders.BUILDERS, "family/file", build)
    with pytest.raises(OSError, match="interrupted"):
        builders.have(tmp_path, "family/file")
    assert list(tmp_path.iterdir()) == []
    for _ in range(2):
        assert builders.have(tmp_path, "family/file").read_text() == "attempt 2"
