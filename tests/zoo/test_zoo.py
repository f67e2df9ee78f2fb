"""The zoo notices each kind of failure that it is there for."""

import dataclasses
import math
import os
import pickle
import time

import numpy as np
import onnx
import pytest

from tests.zoo import store
from tests.zoo.case import Case, Sample
from tests.zoo.judge import judge, relative_error
from tests.zoo.runner import Runner, Worker

NUMPY = ["NumPyExecutionProvider"]
X = np.float32([1, -2, 3])
LOWEST = np.finfo(np.float32).min


def export(path, op_type):
    text = f'<ir_version: 10, opset_import: ["": 21]> g (float[3] x) => (y) {{ y = {op_type}(x) }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return [Sample("x", {"x": X}, [None])]


def verdict_on(folder, peer, original=None, providers=NUMPY):
    export(folder / store.MODEL, "Neg")
    (folder / store.SAMPLES).write_bytes(pickle.dumps([Sample("x", {"x": X}, [original], [peer])]))
    return judge(folder, providers)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.float32([1, 4]), np.float32([2, 4]), 0.25),
        (np.float32([1, LOWEST]), np.float32([2, LOWEST]), 0.5),
        (np.float32([np.nan, np.inf, 0]), np.float32([np.nan, np.inf, 0]), 0),
        (np.float32([np.nan, 1]), np.float32([1, 1]), math.inf),
        (np.float32([1, 1]), np.float32([np.nan, 1]), math.inf),
        (np.float32([-np.inf]), np.float32([LOWEST]), math.inf),
        (np.float64([1]), np.float32([1]), math.inf),
        (np.float32([[1]]), np.float32([1]), math.inf),
        (np.int64([10**6]), np.int64([10**6 + 1]), math.inf),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([{"b": 0.5, "a": 0.25}], [{"a": 0.5, "b": 0.5}], 0.5),
        ([{"a": 1.0}], [{"b": 1.0}], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == error


@pytest.mark.parametrize(
    ("peer", "original", "status"),
    [
        (-X, None, "passed"),
        (-X * 1.0002, None, "wrong"),
        (-X * 1.0002, -X.astype(float), "settled"),
        (-X * 1.01, -X.astype(float) * 1.0002, "wrong"),
        (-X[None], -X.astype(float), "wrong"),
    ],
)
def test_only_float64_overrules_onnx_runtime(tmp_path, peer, original, status):
    assert verdict_on(tmp_path, peer, original).status == status


def test_a_change_in_the_last_bit_fails(tmp_path, monkeypatch):
    answers = iter([[-X]] * 5)
    moved = [np.nextafter(-X, X)]
    monkeypatch.setattr("ortcore.InferenceSession.run", lambda *_: next(answers, moved))
    verdict = verdict_on(tmp_path, -X)
    assert (verdict.status, verdict.failed) == ("drifted", True)


def test_a_fallback_fails(tmp_path):
    verdict = verdict_on(tmp_path, -X, providers=["AbsentExecutionProvider", *NUMPY])
    assert (verdict.status, verdict.failed) == ("fallback", True)


def test_a_crash_or_a_hang_is_a_verdict():
    worker = Worker()
    assert worker.call(os._exit, 3).detail == "the process ended with status 3"
    assert worker.call(int, "one").status == "error"
    worker.seconds_per_call = 0
    assert worker.call(time.sleep, 600).status == "crashed"


def test_stale_files_are_not_used(tmp_path):
    pytest.importorskip("onnxruntime")
    source, folder = tmp_path / "source.py", tmp_path / "case"
    source.write_text("size = 1")
    case = Case("case", __name__, ("Neg",), (), ("numpy", "not-installed"))
    store.export(case, folder)
    assert store.is_current(case, folder)
    for change in ({"arguments": ("Abs",)}, {"sources": (source,)}):
        assert not store.is_current(dataclasses.replace(case, **change), folder)
    with Runner(tmp_path, NUMPY) as runner:
        assert runner.run(case).status == "passed"
        stamp = folder / store.STAMP
        stamp.write_text(stamp.read_text().replace(f'"{np.__version__}"', '"1.0"'))
        verdict = runner.run(case)
    assert (verdict.status, verdict.failed) == ("unexported", True)
