"""Module, Optimizer and the scheduler."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ortcore.training.onnxblock.optim import SGD, AdamW, ClipGradNorm

from ortcore import OrtValue
from ortcore.frontend import PROCESS
from ortcore.training import api, artifacts
from tests.core.conftest import install  # noqa: F401
from tests.core.fakes import FullDevice, fake
from tests.frontends.training.runs import (
    BATCH_NORM,
    DROPOUT,
    NUMPY,
    TRAINABLE,
    WEIGHTS,
    Run,
    assert_all_close,
    batch,
    generate,
    mlp,
    mlp_outputs,
    model_of,
)

RATE = 0.05


def adam(mode=1, eps=1e-6, decay=0.0, corrects=True, spared=()):
    def update(name, w, g, memory, step):
        m = memory["m", name] = 0.9 * memory.get(("m", name), 0) + 0.1 * g
        v = memory["v", name] = 0.999 * memory.get(("v", name), 0) + 0.001 * g * g
        first, second = (1 - 0.9**step, 1 - 0.999**step) if corrects else (1, 1)
        kept = 1 if name in spared else 1 - RATE * decay
        if mode == 0:
            return w * kept - RATE * m / first / (np.sqrt(v / second) + eps)
        return (w - RATE * np.sqrt(second) / first * m / (np.sqrt(v) + eps)) * kept

    return update


def descent(momentum=0.0, decay=0.0):
    def update(name, w, g, memory, step):
        memory[name] = momentum * memory.get(name, 0) + g + decay * w
        return w - RATE * memory[name]

    return update


@pytest.mark.parametrize(
    ("optimizer", "update", "max_norm"),
    [
        (artifacts.OptimType.AdamW, adam(), np.inf),
        (artifacts.OptimType.SGD, descent(), np.inf),
        (AdamW(False, eps=0.01, weight_decay=0.5), adam(1, 0.01, 0.5, False), np.inf),
        (
            AdamW(
                eps=0.01,
                weight_decay=0.5,
                clip_grad=ClipGradNorm(0.3),
                adam_mode=0,
                no_decay=["b1"],
            ),
            adam(0, 0.01, 0.5, spared=["b1"]),
            0.3,
        ),
        (SGD(ClipGradNorm(100), momentum=0.8, weight_decay=0.1), descent(0.8, 0.1), 100),
    ],
)
def test_the_optimizers_arithmetic(tmp_path, optimizer, update, max_norm):
    run, memory = Run(generate(tmp_path, optimizer=optimizer)), {}
    assert run.optimizer.get_learning_rate() == np.float32(0.001)
    run.optimizer.set_learning_rate(RATE)
    expected, view = (
        {name: np.float64(WEIGHTS[name]) for name in TRAINABLE},
        run.state.parameters["w1"].data,
    )
    for step in range(1, 5):
        run.step(*batch(step))
        gradients = {name: np.float64(g) for name, g in run.gradients().items()}
        factor = min(max_norm / np.sqrt(sum((g**2).sum() for g in gradients.values())), 1)
        expected = {
            n: update(n, w, factor * gradients[n], memory, step) for n, w in expected.items()
        }
    assert_all_close(run.weights(), expected)
    np.testing.assert_array_equal(view, run.weights()["w1"])


def test_gradients_add_up_until_they_are_reset(tmp_path):
    run, alone = Run(generate(tmp_path)), []
    assert not run.gradients()["w1"].any()
    for seed in range(3):
        run.module.lazy_reset_grad()
        run.module(*batch(seed))
        alone.append(run.gradients())
    run.module(*batch(0))
    with pytest.raises(RuntimeError, match="node"):
        run.module(batch(1)[0], np.full(6, 99))
    run.module.eval()(*batch(5))
    run.module.train()(*batch(1))
    assert_all_close(run.gradients(), {name: sum(g[name] for g in alone) for name in TRAINABLE})


def test_the_schedule_follows_the_optimizers_steps(tmp_path):
    run = Run(generate(tmp_path), providers=NUMPY)
    scheduler, rates = api.LinearLRScheduler(run.optimizer, 2, 6, 0.4), []
    for _ in range(8):
        rates.append(run.optimizer.get_learning_rate())
        run.step(*batch())
        scheduler.step()
    np.testing.assert_allclose(rates, [0, 0.2, 0.4, 0.3, 0.2, 0.1, 0, 0], 1e-6)


def test_parameters_are_read_and_written_singly_or_as_one_buffer(tmp_path):
    generate(
        tmp_path,
        requires_grad=["w2", "b1"],
        frozen_params=["w1"],
        nominal_checkpoint=True,
        additional_output_names=["y"],
    )
    run, (x, labels) = Run(tmp_path), batch()
    parameters, flat = run.state.parameters, run.module.get_contiguous_parameters()
    assert [(name, p.requires_grad) for name, p in parameters] == [
        ("b1", True),
        ("w1", False),
        ("w2", True),
    ]
    assert parameters["w1"].grad is None
    assert (run.module.get_parameters_size(), run.module.get_parameters_size(False)) == (28, 63)
    in_order = [WEIGHTS[name].ravel() for name in ("w1", "b1", "w2")]
    np.testing.assert_array_equal(flat.numpy(), np.concatenate(in_order))

    run.module(x, labels)
    parameters["w1"].data = 2 * WEIGHTS["w1"]
    expected = mlp_outputs({**WEIGHTS, "w1": 2 * WEIGHTS["w1"]}, x)
    np.testing.assert_allclose(run.module(x, labels)[1], expected, 1e-5, 1e-5)
    with pytest.raises(RuntimeError, match=r"has shape \[7\] and type float32"):
        parameters["b1"] = np.zeros(7)
    with pytest.raises(RuntimeError, match="must have 28 elements"):
        run.module.copy_buffer_to_parameters(flat)

    nominal = Run(tmp_path, "nominal_checkpoint")
    with pytest.raises(RuntimeError, match="nominal"):
        nominal.module(x, labels)
    nominal.module.copy_buffer_to_parameters(flat, trainable_only=False)
    _, y = nominal.step(*map(OrtValue.ortvalue_from_numpy, (x, labels)))
    np.testing.assert_allclose(y.numpy(), mlp_outputs(WEIGHTS, x), 1e-5, 1e-5)


def test_a_frozen_shape_stays_a_constant(tmp_path):
    text = "(float[n,2,3] x) => (float[n,6] y) { r = Reshape(x, shape) y = Mul(r, w) }"
    model = model_of(text, {"shape": np.int64([-1, 6]), "w": np.ones(6, np.float32)})
    run = Run(generate(tmp_path, model, requires_grad=["w"], frozen_params=["shape"]))
    np.testing.assert_allclose(run.module(np.ones((2, 2, 3), np.float32), [0, 5]), np.log(6), 1e-6)
    run.module.copy_buffer_to_parameters(run.module.get_contiguous_parameters(), False)
    with pytest.raises(RuntimeError, match="compiled into the models"):
        run.state.parameters["shape"] = np.int64([6, -1])


def test_batch_normalization_keeps_running_statistics_for_eval_and_export(tmp_path):
    generate(tmp_path, mlp(BATCH_NORM), requires_grad=["scale"], additional_output_names=["y"])
    run, (x, labels) = Run(tmp_path), batch()
    hidden = np.tanh(np.float64(x) @ WEIGHTS["w1"] + WEIGHTS["b1"])

    def outputs(mean, variance):
        scores = (hidden - mean) / np.sqrt(variance + 1e-5)
        return (scores * WEIGHTS["scale"] + WEIGHTS["shift"]) @ WEIGHTS["w2"]

    moments = {"mean": hidden.mean(0), "variance": hidden.var(0)}
    for _ in range(2):
        np.testing.assert_allclose(run.module(x, labels)[1], outputs(**moments), 1e-4, 1e-4)
    running = {name: 0.81 * WEIGHTS[name] + 0.19 * moments[name] for name in moments}
    np.testing.assert_allclose(run.module.eval()(x, labels)[1], outputs(**running), 1e-4, 1e-4)
    assert_all_close(run.weights(), running)

    run.module.export_model_for_inferencing(path := tmp_path / "exported.onnx", ["y", "t"])
    onnx.checker.check_model(path, full_check=True)
    y, t = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert_all_close({"y": y, "t": t}, {"y": outputs(**running), "t": hidden}, 1e-4)


def test_dropout_draws_a_fair_mask_for_each_call_on_every_provider(tmp_path, monkeypatch):
    text = f"(float[n,500] x) => (float[n,500] h) {{ t = Mul(x, w) {DROPOUT} }}"
    generate(
        tmp_path, model_of(text, {"w": np.ones(500, np.float32)}), requires_grad=["w"], loss=None
    )
    run, x = Run(tmp_path), np.ones((400, 500), np.float32)
    first = run.module(x)
    np.testing.assert_allclose(run.gradients()["w"], first.sum(0), 1e-5)
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], 1e-6)
    np.testing.assert_array_equal(Run(tmp_path, providers=NUMPY).module(x), first)
    assert abs(np.mean(first == 0) - 0.25) < 0.005
    monkeypatch.setattr(PROCESS, "seed", 1)
    reseeded = Run(tmp_path, providers=NUMPY)
    for other in (run.module(x), reseeded.module(x), np.roll(first, 1), np.roll(first, 1, 0)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(run.module.eval()(x), x)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike<mean = 1.0, scale = 2.0>(x)", 1, 2),
        ("RandomUniform<low = 1.0, high = 3.0, shape = [100000]>()", 2, 3**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
    ],
)
def test_other_random_operators_follow_the_state(tmp_path, node, mean, deviation):
    text = f"(float[n] x) => (float[n] y) {{ noise = {node} y = Mul(noise, w) }}"
    generate(tmp_path, model_of(text, {"w": np.float32([1])}), requires_grad=["w"], loss=None)
    x = np.full(100_000, 0.2, np.float32)
    first, again = (Run(tmp_path, providers=NUMPY).module(x) for _ in range(2))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], 0.02)


def test_weights_stay_on_their_device(tmp_path, install):  # noqa: F811
    events = install(fake(FullDevice)).events
    on_host, on_device = Run(generate(tmp_path), providers=NUMPY), Run(tmp_path, device="fake")
    for seed in range(3):
        events.clear()
        for run in (on_host, on_device):
            run.module(*batch(9))
            run.step(*batch(seed))
    moved = {shape for kind, shape in events if kind in ("upload", "download")}
    assert moved and moved.isdisjoint(WEIGHTS[name].shape for name in TRAINABLE)
    assert_all_close(on_device.weights(), on_host.weights())
    assert on_device.module.get_contiguous_parameters().device_name() == "fake"


def test_misuse_is_explained(tmp_path):
    run = Run(generate(tmp_path), providers=NUMPY)
    with pytest.raises(RuntimeError, match=r"takes 2 inputs, \['x', 'labels'\]"):
        run.module(batch()[0])
    with pytest.raises(RuntimeError, match="no value named 'z'"):
        run.module.export_model_for_inferencing(tmp_path / "out.onnx", ["z"])
    with pytest.raises(RuntimeError, match="eval_model_uri"):
        api.Module(tmp_path / "training_model.onnx", run.state, providers=NUMPY).eval()(*batch())
    with pytest.raises(RuntimeError, match="No provider here has memory on device abacus"):
        Run(tmp_path, device="abacus")
    other = generate(
        tmp_path / "other", requires_grad=["w1"], frozen_params=["w2"], optimizer=SGD()
    )
    with pytest.raises(RuntimeError, match=r"does not belong .* 'w2'"):
        api.Module(other / "training_model.onnx", run.state)
    with pytest.raises(RuntimeError, match="another optimizer"):
        api.Optimizer(other / "optimizer_model.onnx", run.module)
