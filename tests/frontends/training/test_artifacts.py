"""generate_artifacts, the losses and the blocks."""

import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from ortcore.training.artifacts import LossType
from ortcore.training.onnxblock import blocks, loss

from ortcore import errors
from ortcore.training import onnxblock
from ortcore_training.models import editing
from tests.core.api.support import ROOT
from tests.frontends.training.runs import (
    CLASSES,
    DROPOUT,
    NUMPY,
    TRAINABLE,
    WEIGHTS,
    Run,
    assert_all_close,
    batch,
    cross_entropies,
    differences,
    generate,
    mlp,
    mlp_outputs,
    model_of,
    normal,
)

X, LABELS = batch()
TARGET = 1 / (1 + np.exp(normal(len(X), CLASSES)))
IGNORED, CLASS_WEIGHTS = np.array([0, -1, 2, 1, -1, 1]), np.array([0.5, 2, 3])


def binary(y, positive=1):
    return positive * TARGET * np.logaddexp(0, -y) + (1 - TARGET) * np.logaddexp(0, y)


def weighted(y):
    weights = CLASS_WEIGHTS[IGNORED] * (IGNORED >= 0)
    return (cross_entropies(y, IGNORED) * weights).sum() / weights.sum()


class Penalized(onnxblock.Block):
    def build(self, y):
        penalty = blocks.ReduceSum(keepdims=False)(blocks.Pow(2.0)(blocks.Clip(-1.0, 1.0)("w2")))
        error = loss.L1Loss()(blocks.Sigmoid()(y), "wanted")
        return blocks.Add()(error, blocks.Mul()(blocks.Constant(0.1)(), penalty))


def penalized(y, w):
    return abs(1 / (1 + np.exp(-y)) - TARGET).mean() + 0.1 * (np.clip(w["w2"], -1, 1) ** 2).sum()


@pytest.mark.parametrize(
    ("given", "target", "reference"),
    [
        (LossType.MSELoss, TARGET, lambda y, _: ((y - TARGET) ** 2).mean()),
        (LossType.L1Loss, TARGET, lambda y, _: abs(y - TARGET).mean()),
        (LossType.BCEWithLogitsLoss, TARGET, lambda y, _: binary(y).mean()),
        (LossType.CrossEntropyLoss, LABELS, lambda y, _: cross_entropies(y, LABELS).mean()),
        (loss.CrossEntropyLoss(CLASS_WEIGHTS), IGNORED, lambda y, _: weighted(y)),
        (loss.MSELoss("none"), TARGET, lambda y, _: (y - TARGET) ** 2),
        (
            loss.BCEWithLogitsLoss(np.float32(2), "sum", CLASS_WEIGHTS),
            TARGET,
            lambda y, _: 2 * binary(y, CLASS_WEIGHTS).sum(),
        ),
        (Penalized(), TARGET, penalized),
    ],
)
def test_losses_and_their_gradients(tmp_path, given, target, reference):
    run = Run(generate(tmp_path, mlp(opset=11), loss=given), providers=NUMPY)
    expected = reference(mlp_outputs(WEIGHTS, X), WEIGHTS)
    np.testing.assert_allclose(run.module(X, target), expected, 1e-5, 1e-6)
    np.testing.assert_allclose(run.module.eval()(X, target), expected, 1e-5, 1e-6)
    gradients = differences(lambda w: reference(mlp_outputs(w, X), w).sum(), WEIGHTS)
    assert_all_close(run.gradients(), gradients, 1e-4)


def test_binary_cross_entropy_is_finite_for_large_logits(tmp_path):
    run = Run(generate(tmp_path, loss=LossType.BCEWithLogitsLoss))
    run.state.parameters["w2"] = WEIGHTS["w2"] * 1000
    np.testing.assert_allclose(
        run.module(X, TARGET), binary(mlp_outputs(run.weights(), X)).mean(), 1e-5
    )
    assert all(np.isfinite(gradient).all() for gradient in run.gradients().values())


@pytest.mark.parametrize(("shape", "axis"), [("n,t,4", -1), ("n,4,t", 1)])
def test_the_classes_of_sequences(tmp_path, shape, axis):
    model = model_of(
        f"(float[{shape}] x) => (float[{shape}] y) {{ y = Mul(x, w) }}", {"w": normal(1)}
    )
    run = Run(generate(tmp_path, model, requires_grad=["w"]), providers=NUMPY)
    scores, labels = normal(2, 3, 4), np.array([[0, 3, 1], [2, 2, 0]])
    found = run.module(np.moveaxis(scores, -1, axis), labels)
    np.testing.assert_allclose(found, cross_entropies(scores * normal(1), labels).mean(), 1e-5)


def test_the_files_are_standard_and_the_model_is_left_alone(tmp_path):
    model = mlp(DROPOUT)
    generate(tmp_path / "new", model, prefix="a_", nominal_checkpoint=True)
    assert model == mlp(DROPOUT)
    models = {f"a_{role}_model.onnx" for role in ("training", "eval", "optimizer")}
    assert {p.name for p in (tmp_path / "new").iterdir()} == {
        "a_checkpoint",
        "a_nominal_checkpoint",
        *models,
    }
    for name in models:
        onnx.checker.check_model(tmp_path / "new" / name)
        onnxruntime.InferenceSession(tmp_path / "new" / name)


def test_outputs_and_loss_inputs_are_chosen_by_name(tmp_path):
    onnx.save(mlp(), path := tmp_path / "model.onnx")
    chosen = {"loss_input_names": ["t"], "additional_output_names": ["y", "s"]}
    run = Run(generate(tmp_path, str(path), loss=LossType.MSELoss, **chosen))
    hidden = X @ WEIGHTS["w1"] + WEIGHTS["b1"]
    error, y, s = run.module(X, np.zeros_like(hidden))
    assert (run.module.input_names(), run.module.output_names()[1:]) == (
        ["x", "target"],
        ["y", "s"],
    )
    np.testing.assert_allclose(error, np.mean(np.tanh(hidden) ** 2), 1e-5)
    assert_all_close({"y": y, "s": s}, {"y": mlp_outputs(WEIGHTS, X), "s": hidden})
    assert run.gradients()["w1"].any() and not run.gradients()["w2"].any()


def test_a_training_block_writes_the_same_artifacts(tmp_path):
    class Classifier(onnxblock.TrainingBlock):
        def build(self, scores):
            return loss.CrossEntropyLoss()(scores), scores

    block, optimizer = Classifier(), onnxblock.optim.AdamW()
    for name in TRAINABLE:
        block.requires_grad(name)
    with onnxblock.base(mlp()):
        block("y")
    with onnxblock.empty_base():
        optimizer(block.parameters())
    models = *block.to_model_proto(), optimizer.to_model_proto()
    for role, model in zip(("training", "eval", "optimizer"), models):
        onnx.save(model, tmp_path / f"{role}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), tmp_path / "checkpoint")
    runs = [Run(folder, providers=NUMPY) for folder in (tmp_path, generate(tmp_path / "plain"))]
    for run in runs:
        run.step(X, LABELS)
    assert_all_close(runs[0].weights(), runs[1].weights(), 0)

    runs[0].state.save_checkpoint(runs[0].state, tmp_path / "trained")
    onnxblock.load_checkpoint_to_model(tmp_path / "trained", model := mlp())
    loaded = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    assert_all_close(loaded, runs[0].weights(), 0)


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({"requires_grad": ["w3"]}, RuntimeError, "'w3', which is not an initializer"),
        ({"requires_grad": None}, RuntimeError, "nothing to train"),
        ({"requires_grad": "w1"}, RuntimeError, "list of names"),
        ({"frozen_params": ["w1"]}, RuntimeError, "in both"),
        ({"loss": "mse"}, RuntimeError, "must be a LossType"),
        ({"optimizer": "adam"}, TypeError, "must be an OptimType"),
        ({"additional_output_names": ["z"]}, RuntimeError, "no value named 'z'"),
        ({"ort_format": True}, errors.NotImplemented, "omit ort_format"),
        ({"custom_op_library": "ops.so"}, errors.NotImplemented, "ortcore.custom_op"),
        ({"model": "missing.onnx"}, errors.NoSuchFile, "does not exist"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, given, kind, words):
    with pytest.raises(kind, match=words):
        generate(tmp_path, **given)
    assert not list(tmp_path.iterdir())


def test_a_program_for_onnx_runtime_runs_under_the_alias(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    program = """if True:
        import ortcore; ortcore.install_as_onnxruntime()
        import numpy as np
        import onnxruntime.training.onnxblock as onnxblock
        from onnxruntime.training import artifacts
        from onnxruntime.training.api import CheckpointState, Module, Optimizer
        from onnxruntime.training.onnxblock.loss import MSELoss

        artifacts.generate_artifacts("model.onnx", ["w2"], [], MSELoss(), onnxblock.optim.SGD())
        module = Module("training_model.onnx", CheckpointState.load_checkpoint("checkpoint"))
        inputs = np.ones((2, 5), np.float32), np.ones((2, 3), np.float32)
        first = module(*inputs)
        Optimizer("optimizer_model.onnx", module).step()
        assert module(*inputs) < first
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_large_weights_go_beside_their_model(tmp_path, monkeypatch):
    monkeypatch.setattr(editing, "_MAX_INLINE_BYTES", 0)
    w, x = normal(40, 40), normal(2, 40)
    text = "(float[n,40] x) => (float[n,40] y) { p = MatMul(x, w) y = Add(p, b) }"
    for _ in range(2):
        generate(tmp_path, model_of(text, {"w": w, "b": w[0]}), requires_grad=["b"])
    assert (tmp_path / "eval_model.onnx.data").stat().st_size == w.nbytes
    run = Run(tmp_path, providers=NUMPY)
    run.step(x, [0, 1])
    run.module.export_model_for_inferencing(tmp_path / "out.onnx", ["y"])
    (y,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ w + run.weights()["b"], 1e-5, 1e-5)


def test_the_documented_examples_run(tmp_path, monkeypatch):
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert {"trained.onnx", "penalized_checkpoint"} < {path.name for path in tmp_path.iterdir()}
