"""Saving, resuming, and files that are refused."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from ortcore.training.api import CheckpointState

from ortcore import errors
from ortcore.training import api, onnxblock
from tests.frontends.training.runs import (
    BATCH_NORM,
    DROPOUT,
    NUMPY,
    WEIGHTS,
    Run,
    assert_all_close,
    batch,
    generate,
    mlp,
)


@pytest.fixture
def folder(tmp_path):
    return generate(tmp_path)


@pytest.mark.parametrize("broken_at", [4, 5])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path, broken_at):
    """A step takes two calls, so the odd break falls between them."""
    generate(tmp_path, mlp(BATCH_NORM.replace("h,", "u,") + DROPOUT.replace("(t,", "(u,")))

    def train(run, calls):
        scheduler, losses = api.LinearLRScheduler(run.optimizer, 2, 8, 0.1), []
        for call in calls:
            losses.append(run.step(*batch(call)) if call % 2 else run.module(*batch(call)))
            scheduler.step()
        return losses

    run = Run(tmp_path)
    train(run, range(broken_at))
    CheckpointState.save_checkpoint(run.state, tmp_path / "saved", include_optimizer_state=True)
    resumed = Run(tmp_path, "saved")
    assert resumed.optimizer.get_learning_rate() == run.optimizer.get_learning_rate()
    assert train(resumed, range(broken_at, 10)) == train(run, range(broken_at, 10))
    assert_all_close(resumed.weights(), run.weights(), 0)


def test_it_is_safetensors_with_properties_and_by_default_no_moments(folder):
    run = Run(folder, providers=NUMPY)
    loss = run.step(*batch())
    properties = {"epoch": 3, "loss": loss, "note": "naïve", "rate": 0.1}
    for name, value in properties.items():
        run.state.properties[name] = value
    with pytest.raises(TypeError, match="int, a float or a str"):
        run.state.properties["list"] = [1]
    CheckpointState.save_checkpoint(run.state, folder / "saved")
    assert_all_close(run.weights(), safetensors.numpy.load_file(folder / "saved"), 0)
    assert (folder / "saved").stat().st_mode == (folder / "eval_model.onnx").stat().st_mode
    assert dict(CheckpointState.load_checkpoint(folder / "saved").properties) == properties


def test_types_that_numpy_lacks_are_kept(tmp_path):
    arrays = {str(t): np.array([1, -2, 3], t) for t in (ml_dtypes.bfloat16, ml_dtypes.int4, bool)}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 2), np.float32)}
    frozen = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnxblock.save_checkpoint(([], frozen), tmp_path / "saved")
    parameters = CheckpointState.load_checkpoint(tmp_path / "saved").parameters
    for name, array in arrays.items():
        np.testing.assert_array_equal(parameters[name].data, array, strict=True)


def test_a_failed_save_leaves_the_old_file(folder, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    with pytest.raises(errors.Fail, match="No space left"):
        CheckpointState.save_checkpoint(state, folder / "checkpoint")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda data: b"\x08\x00\x00\x00ODTC" + data,
            "ONNX Runtime's own format.*generate_artifacts",
        ),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "version 2.*Upgrade"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'steps\\": 0', b'steps\\": 7'), "checksum"),
        (lambda data: safetensors.numpy.save(WEIGHTS), "ortcore did not write"),
    ],
)
def test_other_checkpoints_are_refused(folder, spoil, words):
    path = folder / "checkpoint"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(errors.InvalidArgument, match=words):
        CheckpointState.load_checkpoint(path)


def test_other_models_are_refused(folder):
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    foreign, newer = mlp(), onnx.load(folder / "training_model.onnx")
    foreign.graph.node.add(op_type="InPlaceAccumulatorV2", domain="com.microsoft")
    newer.metadata_props[-1].value = json.dumps({"version": 2})
    for model, words in [
        (foreign, "ONNX Runtime's own.*generate_artifacts"),
        (mlp(), "not written by"),
        (newer, "version 2.*Upgrade"),
        (onnx.load(folder / "eval_model.onnx"), "is the eval model"),
    ]:
        onnx.save(model, folder / "other.onnx")
        with pytest.raises(errors.InvalidGraph, match=words):
            api.Module(folder / "other.onnx", state)
    with pytest.raises(errors.NoSuchFile):
        CheckpointState.load_checkpoint(folder / "missing")
