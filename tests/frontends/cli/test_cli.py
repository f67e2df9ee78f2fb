from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import ortcore
from ortcore.testing import assert_close
from tests.core.fakes import NUMPY

pytestmark = pytest.mark.usefixtures("files")


def test_providers_lists_each_plugin_with_a_reason_for_any_that_is_missing(command):
    found = {entry["name"]: entry for entry in command("providers --json")["providers"]}
    assert all(entry["available"] or entry["reason"] for entry in found.values())
    assert all(found[name]["available"] for name in ortcore.get_available_providers())
    assert "option exclude_ops" in command("providers --options")


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "feed.npz"])
def test_run_reads_inputs_and_saves_outputs(command, feed, given):
    np.savez("feed.npz", **feed)
    assert "[5, 16]" in command(f"run model.onnx --input {given} --output out.npz")
    assert_close(
        [np.load("out.npz")["y"]], onnxruntime.InferenceSession("model.onnx").run(None, feed)
    )


@pytest.mark.parametrize(("shape", "rows"), [("", 1), ("--shape x=7x16", 7), ("--shape rows=3", 3)])
def test_run_makes_random_inputs(command, shape, rows):
    assert command(f"run model.onnx {shape} --json")["outputs"][0]["shape"] == [rows, 16]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "'absent.onnx' does not exist"),
        ("explain x.npy", "not a valid ONNX model"),
        ("run model.onnx --input absent.npy", "'absent.npy' cannot be read"),
        ("run model.onnx --input model.onnx", "no usable .npy or .npz"),
        ("run model.onnx --input z=x.npy", "inputs are ['x']"),
        ("bench model.onnx --shape x=2x3", "Expected: 16"),
        ("explain model.onnx --shape z=2", "named dimensions"),
        ("tune model.onnx --tolerance -1", "must be 0 or more"),
        ("run model.onnx --providers [oops", "not valid JSON"),
        ("run model.onnx --providers Abacus --strict", "Abacus is not available"),
        (f"compile model.onnx --providers {NUMPY} --output out", "no compiled form"),
        ("compile model.onnx --output model.onnx", "is the model itself"),
        ("check model.onnx --output .", "would replace the model"),
    ],
)
def test_an_error_is_one_message_that_names_its_cause(command, line, cause):
    message = command(line, status=1)
    assert message.startswith("ortcore: error:") and cause in message
    assert "Traceback" not in message


def test_explain_shows_the_cut_and_what_the_model_needs(command):
    providers = '[["CPUExecutionProvider",{"exclude_ops":"Tanh"}]]'
    report = command(f"explain model.onnx --providers {providers} --json")
    assert sum(len(part["nodes"]) for part in report["partitions"]) == 8
    assert report["operators"][0] == {
        "domain": "", "op_type": "MatMul", "version": 13, "types": ["tensor(float)"], "count": 4
    }  # fmt: skip
    assert "tensor(float)" in command("explain model.onnx")


def test_bench_takes_turns_with_onnx_runtime_and_profiles(command):
    result = command(f"bench model.onnx --providers {NUMPY} --seconds 0 --runs 10 --profile --json")
    assert result["ortcore"]["runs"] == result["onnxruntime"]["runs"] == 10
    assert result["relative_error"] < 1e-5
    assert {cost["name"] for cost in result["profile"]["operators"]} == {"MatMul", "Tanh"}
    text = command(
        f"bench model.onnx --providers {NUMPY} --seconds 0 --alone --profile --trace t.json"
    )
    assert "product0" in text and "activations peak" in text
    assert "model_run" in Path("t.json").read_text()


def test_a_compiled_model_opens_in_place_of_the_original(command, feed):
    pytest.importorskip("openvino")
    written = command("compile model.onnx --output out --json")["model"]
    session = ortcore.InferenceSession(written)
    assert [node.op_type for part in session.explain().partitions for node in part.nodes] == [
        "EPContext"
    ]
    assert_close(
        session.run(None, feed), onnxruntime.InferenceSession("model.onnx").run(None, feed)
    )


def test_tune_prints_a_providers_list_that_works(command, feed):
    result = command("tune model.onnx --input x.npy --seconds 0 --json")
    assert len(result["trials"]) >= 2
    expected = onnxruntime.InferenceSession("model.onnx").run(None, feed)
    providers = [entry if isinstance(entry, str) else tuple(entry) for entry in result["providers"]]
    assert_close(
        ortcore.InferenceSession("model.onnx", providers=providers).run(None, feed), expected
    )


def test_check_passes_an_exact_placement_and_writes_nothing(command):
    assert "No node diverges" in command("check model.onnx --input x.npy")
    assert not list(Path().glob("ortcore-check-*"))
