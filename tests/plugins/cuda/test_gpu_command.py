"""`python -m benchmarks.gpu`, as far as it goes without a GPU."""

import json

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import report, speed
from benchmarks.models import Workload
from ortcore.errors import FallbackWarning, warn


def test_without_a_gpu_it_says_so(machine, capsys, tmp_path):
    machine.driver_version = 0
    assert command.main(["--output", str(tmp_path / "report.md")]) == 2
    assert "needs an NVIDIA GPU: this machine has no NVIDIA driver" in capsys.readouterr().err


def test_offline_a_seeded_model_is_measured_and_the_report_says_so(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(speed, "pretrained", lambda name: None)
    monkeypatch.setattr(speed, "_WARM_UP_CALLS", 3)
    monkeypatch.setattr(speed, "open_peer", lambda *given: ("an idle peer", lambda feed: None))
    workloads = [Workload("MiniLM 1x4", "minilm", 1, 4)]
    rows = list(speed.measure("minilm", workloads, ("FP32", "FP16"), seconds=0))
    assert [(row["is_right"], row["warnings"]) for row in rows] == [(True, [])] * 2
    assert 0 < rows[0]["error"] < rows[1]["error"]

    def run_stage(name, arguments, deadline):
        assert all((command.ROOT / path).exists() for path in arguments if path.endswith(".py"))
        return report.Stage(name, 0, "\n".join(map(json.dumps, rows * (arguments[-1] == "minilm"))))

    monkeypatch.setattr(command, "run_stage", run_stage)
    assert command.main(["--output", str(tmp_path / "report.md")]) == 0
    text = (tmp_path / "report.md").read_text()
    for words in ("Test double", "none wrong", "seeded weights", "0 of 2 compared", "MISSED"):
        assert words in text


@pytest.mark.parametrize(("seconds", "verdict"), [(0, "OUT OF TIME"), (600, "FAILED")])
def test_a_stage_that_fails_or_overruns_spoils_the_verdict(seconds, verdict):
    stage = command.run_stage("stage", ["no_such_module"], command.time.monotonic() + seconds)
    text = report.render({"devices": ["GPU"], "version": ""}, [stage], [], 0)
    assert f"stage: {verdict}" in text and "none wrong" not in text


def test_a_fallback_while_timing_spoils_the_verdict():
    assert report.is_right([], [{"is_right": True, "warnings": []}])
    assert not report.is_right([], [{"is_right": True, "warnings": ["declined a call"]}])


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
def test_a_fallback_fails_the_tests_for_a_real_gpu(monkeypatch, request):
    monkeypatch.setattr("tests.plugins.cuda.conftest.ON_A_REAL_GPU", True)
    assert request.getfixturevalue("gpu") is None
    with pytest.raises(FallbackWarning):
        warn("The session moves to the CPU.", FallbackWarning)
