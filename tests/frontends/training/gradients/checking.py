"""Checking a backward graph against central differences of the model's own loss."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node

from ortcore.testing import assert_close, make_model, open_session
from ortcore.training import backward

NUMPY = ["NumPyExecutionProvider"]


@dataclass(frozen=True)
class Fed:
    """An input that is fed, and not differentiated by."""

    array: np.ndarray


@dataclass(frozen=True)
class Fixed:
    """A floating-point initializer."""

    array: np.ndarray


@dataclass
class Case:
    """One node. A float64 array is an input to differentiate by, and any other an initializer."""

    operator: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: str = "y"  # A letter for each that the loss reads, and "-" for the others.
    opset: int = 21
    # Why ONNX Runtime cannot check the case.
    no_peer: str = ""
    # Whether the operator rounds to float32 whatever its inputs are, which needs longer steps.
    is_rounded: bool = False
    # The type and the declared shapes to check against differences with.
    only: type = np.float64
    declared: str = "named"
    # So many of the last inputs are read by the node's bodies, and not by the node.
    captured: int = 0

    def model(self, dtype=np.float64, declared="free"):
        """The model, a feed, and the names to differentiate by."""
        feed, constants, wrt, names = {}, {}, [], []
        for n, operand in enumerate(self.inputs):
            names.append("" if operand is None else f"x{n}")
            if operand is None:
                continue
            array = np.asarray(getattr(operand, "array", operand))
            varies = array.dtype == np.float64 and not isinstance(operand, Fed | Fixed)
            wrt += [names[-1]] * varies
            home = feed if varies or isinstance(operand, Fed) else constants
            home[names[-1]] = array.astype(dtype) if array.dtype == np.float64 else array
        domain, _, op_type = self.operator.rpartition(".")
        outputs = [f"y{n}" for n in range(len(self.outputs))]
        given = {k: v(dtype) if callable(v) else v for k, v in self.attributes.items()}
        names = names[: len(names) - self.captured]
        nodes = [make_node(op_type, names, outputs, "subject", domain=domain, **given)]
        read = [name for name, letter in zip(outputs, self.outputs) if letter != "-"]
        nodes += loss_nodes(read, dtype)
        inputs = {k: (v.dtype, _declared(v, declared, k in wrt)) for k, v in feed.items()}
        model = make_model(nodes, inputs, {"loss": (dtype, ())}, constants, opset=self.opset)
        return model, feed, wrt


def _declared(array, declared, varies):
    if declared == "static" or (not varies and array.dtype.kind == "i" and array.ndim == 1):
        return array.shape
    # Names that claim all sizes to be equal, which nothing may rely on.
    return None if declared == "unranked" else ["n" if declared == "named" else None] * array.ndim


def loss_nodes(names, dtype):
    """A loss in which every element has a slope of its own."""
    nodes, to = [], onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for name in names:
        nodes += [
            make_node("Cast", [name], [f"{name}/cast"], to=to),
            make_node("Sin", [f"{name}/cast"], [f"{name}/sine"]),
            make_node("ReduceSum", [f"{name}/sine"], [f"{name}/sum"], keepdims=0),
        ]
    return [*nodes, make_node("Sum", [f"{name}/sum" for name in names], ["loss"])]


def slope_along(session, feed, name, direction, output="loss", step=1e-5):
    ahead, behind = (
        session.run([output], {**feed, name: np.asarray(feed[name] + sign * step * direction)})[0]
        for sign in (1, -1)
    )
    return (ahead.sum() - behind.sum()) / (2 * step)


def assert_gradients_match(model, feed, wrt, graph=None, *, is_rounded=False):
    """Along two random directions for each input. Returns the gradients."""
    step, tolerance = (1e-2, 5e-4) if is_rounded else (1e-5, 1e-6)
    graph = graph or backward(model, "loss", wrt)
    forward, random = open_session(model, NUMPY), np.random.default_rng(0)
    loss, *gradients = open_session(graph, NUMPY).run(None, feed)
    assert_close(loss, forward.run(["loss"], feed)[0], tolerance, tolerance)
    for name, gradient in zip(wrt, gradients, strict=True):
        assert (gradient.shape, gradient.dtype) == (feed[name].shape, feed[name].dtype)
        for direction in random.standard_normal((2, *gradient.shape), gradient.dtype):
            expected = slope_along(forward, feed, name, direction, step=step)
            if is_rounded:  # Richardson's extrapolation makes up for the long step.
                coarse = slope_along(forward, feed, name, direction, step=2 * step)
                expected += (expected - coarse) / 3
            found = (gradient * direction).sum()
            assert abs(found - expected) <= tolerance * (1 + abs(expected)), (name, found, expected)
    return gradients


def run_on_peer(model, feed, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
