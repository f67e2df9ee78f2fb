"""`python -m benchmarks.gpu`, as far as it goes without a GPU."""

import json

import numpy as np
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import chat, report, speed, timing
from benchmarks.gpu.backends import BACKENDS, CUDA
from benchmarks.gpu.chat_model import TINY, chat_model, feed_for
from ortcore.errors import FallbackWarning, warn
from tests.frontends.decoders import Oracle


def test_without_a_gpu_it_says_so(machine, capsys):
    machine.driver_version = 0
    assert command.main(["--providers", "cuda"]) == 2
    assert "needs a GPU.\nCUDA: this machine has no NVIDIA driver" in capsys.readouterr().err


@pytest.mark.parametrize("key", BACKENDS)
def test_the_checks_exist(key):
    for _, arguments in command.checks(BACKENDS[key]):
        paths = [argument.split("::")[0] for argument in arguments if ".py" in argument]
        assert paths and all((command.ROOT / path).exists() for path in paths)


def test_offline_seeded_models_are_measured_and_the_report_says_so(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(speed, "pretrained", lambda name: None)
    monkeypatch.setattr(speed, "_WARM_UP_CALLS", 3)
    monkeypatch.setattr(speed, "open_peer", lambda *given: ("an idle peer", lambda feed: None))
    backends = [CUDA._replace(precisions=("FP32", "FP16"))]
    rows = {name: list(timing.rows(name, backends, rehearses=True)) for name in timing.REHEARSED}
    for own in rows.values():
        assert [(row["is_right"], row["warnings"]) for row in own] == [(True, [])] * 2
    assert 0 < rows["minilm"][0]["error"] < rows["minilm"][1]["error"]
    assert [row["targets"] for row in rows["chat"]] == [{}, {"eager": 1.0, "graph": 1.5}]

    def run_stage(name, arguments, deadline, rehearses):
        return report.Stage(name, 0, "\n".join(map(json.dumps, rows.get(arguments[1], []))))

    monkeypatch.setattr(command, "run_stage", run_stage)
    assert command.main(["--providers", "cuda", "--output", str(tmp_path / "report.md")]) == 0
    text = (tmp_path / "report.md").read_text()
    for words in ("Test double", "none wrong", "seeded weights", "0 of 2 compared", "MISSED"):
        assert words in text
    assert "Llama, a token" in text and "onnxruntime is not the GPU build" in text


def test_the_peer_decodes_in_its_shared_buffers():
    session, talk = Oracle(chat_model(TINY)).session, chat.Chat("", TINY, 3, 7)
    run = chat.with_shared_buffers(session, talk, np.float32, "cpu")
    whole = session.run(["logits"], feed_for(talk.tokens, 0) | TINY.empty_cache(np.float32))[0]
    for _ in range(2):
        logits = np.concatenate([run(*call) for call in talk.calls()], 1)
        np.testing.assert_allclose(logits, whole, atol=1e-5)


@pytest.mark.parametrize(("seconds", "verdict"), [(0, "OUT OF TIME"), (600, "FAILED")])
def test_a_stage_that_fails_or_overruns_spoils_the_verdict(seconds, verdict):
    stage = command.run_stage("stage", ["no_such_module"], command.time.monotonic() + seconds)
    text = report.render({}, [stage], [], 0)
    assert f"stage: {verdict}" in text and "none wrong" not in text


def test_a_fallback_while_timing_spoils_the_verdict(machine):
    machine.failing["cublasLtMatmulAlgoGetHeuristic"] = lambda *arguments: "NOT_SUPPORTED"
    rows = list(timing.rows("chat", [CUDA], rehearses=True))
    assert all(row["is_right"] for row in rows) and not report.is_right([], rows)
    assert "Warning: cuBLASLt cannot" in report.render({}, [], rows, 0)


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
def test_a_fallback_fails_the_tests_for_a_real_gpu(monkeypatch, request):
    monkeypatch.setattr("tests.plugins.cuda.conftest.ON_A_REAL_GPU", True)
    assert request.getfixturevalue("gpu") is None
    with pytest.raises(FallbackWarning):
        warn("The session moves to the CPU.", FallbackWarning)
