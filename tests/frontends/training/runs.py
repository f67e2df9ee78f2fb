"""Small models, and runs of them."""

import contextlib
import warnings

import numpy as np
import onnx.parser

from ortcore.errors import FallbackWarning
from ortcore.training import api, artifacts, onnxblock

NUMPY = ["NumPyExecutionProvider"]
FEATURES, HIDDEN, CLASSES = 5, 7, 3
TRAINABLE = ["w1", "b1", "w2"]
DROPOUT = """ratio = Constant<value = float {0.25}>() on = Constant<value = bool {1}>()
    h = Dropout(t, ratio, on)"""
BATCH_NORM = "h, m2, v2 = BatchNormalization<training_mode = 1>(t, scale, shift, mean, variance)"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def model_of(text, weights, opset=17):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    used = {name for node in model.graph.node for name in node.input}
    tensors = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(tensor for tensor in tensors if tensor.name in used)
    return model


WEIGHTS = {
    "w1": normal(FEATURES, HIDDEN),
    "b1": normal(HIDDEN),
    "w2": normal(HIDDEN, CLASSES),
    "up": normal(HIDDEN, 4000) / 3,
    "down": normal(4000, HIDDEN) / 60,
    **{
        name: normal(HIDDEN, seed=len(name)) ** 2 for name in ("scale", "shift", "mean", "variance")
    },
}


def mlp(middle="h = Identity(t)", opset=17, batch="n"):
    """`middle` makes `h` of the hidden layer `t`."""
    ports = f"(float[{batch},{FEATURES}] x) => (float[{batch},{CLASSES}] y)"
    body = f"p = MatMul(x, w1) s = Add(p, b1) t = Tanh(s) {middle} y = MatMul(h, w2)"
    return model_of(f"{ports} {{ {body} }}", WEIGHTS, opset)


def mlp_outputs(weights, x):
    return np.tanh(np.float64(x) @ weights["w1"] + weights["b1"]) @ weights["w2"]


def cross_entropies(scores, labels):
    chosen = np.take_along_axis(scores, labels[..., None], -1)[..., 0]
    return np.log(np.exp(scores).sum(-1)) - chosen


def differences(loss, weights):
    """The gradients of `loss(weights)`, by central differences in float64."""
    weights = {name: np.array(weights[name], np.float64) for name in TRAINABLE}
    gradients = {name: np.empty_like(x) for name, x in weights.items()}
    for name, x in weights.items():
        for at in np.ndindex(x.shape):
            step = np.zeros_like(x)
            step[at] = 1e-6
            up, down = (loss({**weights, name: x + sign * step}) for sign in (1, -1))
            gradients[name][at] = (up - down) / 2e-6
    return gradients


def batch(seed=0, rows=6):
    return normal(rows, FEATURES, seed=seed), np.random.default_rng(seed).integers(0, CLASSES, rows)


def generate(folder, model=None, **given):
    defaults = {
        "requires_grad": TRAINABLE,
        "loss": artifacts.LossType.CrossEntropyLoss,
        "optimizer": artifacts.OptimType.AdamW,
    }
    artifacts.generate_artifacts(model or mlp(), artifact_directory=folder, **defaults | given)
    return folder


class Run:
    def __init__(self, folder, checkpoint="checkpoint", kind=api.Module, **options):
        self.state = api.CheckpointState.load_checkpoint(folder / checkpoint)
        paths = folder / "training_model.onnx", folder / "eval_model.onnx"
        self.module = kind(paths[0], self.state, paths[1], **options)
        self.optimizer = api.Optimizer(folder / "optimizer_model.onnx", self.module)

    def step(self, *inputs):
        outputs = self.module(*inputs)
        self.optimizer.step()
        self.module.lazy_reset_grad()
        return outputs

    def weights(self):
        return {name: p.data.copy() for name, p in self.state.parameters}

    def gradients(self):
        return {name: p.grad.copy() for name, p in self.state.parameters if p.requires_grad}


def assert_all_close(found, expected, tolerance=1e-5):
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, tolerance, tolerance, err_msg=name)


@contextlib.contextmanager
def pair(folder, model=None, **given):
    """A run on the cluster, and the same on one node. Not to split a batch is an error."""
    generate(folder, model, optimizer=onnxblock.optim.SGD(momentum=0.5), **given)
    runs = Run(folder, kind=api.ClusterModule, providers=NUMPY), Run(folder, providers=NUMPY)
    with runs[0].module, warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield runs


def assert_same_step(runs, *inputs):
    found, expected = (run.step(*inputs) for run in runs)
    for a, b in zip(found, expected) if isinstance(found, tuple) else [(found, expected)]:
        np.testing.assert_allclose(a, b, 1e-5, 1e-5, strict=True)
    for read in (Run.gradients, Run.weights):
        assert_all_close(*map(read, runs))
