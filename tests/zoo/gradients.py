"""Check the backward graph of each transformers export that `python -m tests.zoo` has kept.

The gradients of all weights, in float32, must give the slope along a random direction that central
differences give for the same model in float64. Where they do not, the gradients in float64 must.
"""

import argparse
import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node, make_tensor_value_info

from ortcore.planning.selection import parse_providers
from ortcore.testing import open_session
from ortcore.training import backward
from tests.frontends.training.gradients.checking import NUMPY, run_on_peer
from tests.zoo import store

PEER = "onnxruntime"
STEP, TOLERANCE = 1e-9, 1e-4


def with_loss(model, outputs, random):
    """Add a random linear loss, and turn the weights into inputs. Returns those to feed."""
    graph, terms = model.graph, []
    for port, y in zip(graph.output, outputs):
        if getattr(y, "dtype", None) == np.float32 and y.size and (abs(y) < 1e9).all():
            factors = random.standard_normal(y.shape, np.float32) / (np.linalg.norm(y) + 1e-6)
            terms.append(f"loss/{len(terms)}")
            constant = numpy_helper.from_array(np.asarray(factors, np.float32))
            graph.node.extend([
                make_node("Constant", [], [f"{terms[-1]}/factors"], value=constant),
                make_node("Mul", [port.name, f"{terms[-1]}/factors"], [f"{terms[-1]}/terms"]),
                make_node("ReduceSum", [f"{terms[-1]}/terms"], [terms[-1]], keepdims=0),
            ])  # fmt: skip
    graph.node.append(make_node("Sum", terms, ["loss/total"]))
    del graph.output[:], graph.value_info[:]
    graph.output.append(make_tensor_value_info("loss/total", TensorProto.FLOAT, ()))
    weights, scales = {}, {n for node in graph.node if node.op_type == "Resize" for n in node.input}
    for tensor in [t for t in graph.initializer if t.data_type == TensorProto.FLOAT]:
        array = numpy_helper.to_array(tensor)
        if array.size > 4 and tensor.name not in scales and (abs(array) < 1e4).all():
            weights[tensor.name] = array
            graph.input.append(make_tensor_value_info(tensor.name, tensor.data_type, array.shape))
            graph.initializer.remove(tensor)
    return weights


def widen(graph):
    """Turn float32 into float64, except for Resize's scales, which have no other type."""
    tensors, nodes = list(graph.initializer), []
    for port in (*graph.input, *graph.output, *graph.value_info):
        if port.type.tensor_type.elem_type == TensorProto.FLOAT:
            port.type.tensor_type.elem_type = TensorProto.DOUBLE
    for node in graph.node:
        if node.op_type == "Resize" and node.input[2]:
            narrow = f"{node.output[0]}/scales"
            nodes.append(make_node("Cast", [node.input[2]], [narrow], to=TensorProto.FLOAT))
            node.input[2] = narrow
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE
            if attribute.HasField("g"):
                widen(attribute.g)
            tensors += [attribute.t] * attribute.HasField("t")
        nodes.append(node)
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    del graph.node[:]
    graph.node.extend(nodes)


def widened(feed):
    return {k: v.astype(np.float64) if v.dtype == np.float32 else v for k, v in feed.items()}


def slope_error(gradients, wide, feed, random):
    """Relative to the size that a slope along such a direction has."""
    # Every weight counts alike, unless its gradient is little more than rounding.
    norms = np.array([np.linalg.norm(gradient) for gradient in gradients.values()], np.float64)
    usual = np.median(norms[norms != 0])
    scales = usual / np.maximum(norms, usual / 100)
    steps = {k: s * STEP * random.standard_normal(feed[k].shape) for k, s in zip(gradients, scales)}
    ahead, behind = (
        wide.run(None, feed | {k: feed[k] + sign * step for k, step in steps.items()})[0]
        for sign in (1, -1)
    )
    found = sum((gradients[name] * step).sum() for name, step in steps.items())
    return abs(found - (ahead - behind) / 2) / STEP / np.linalg.norm(norms * scales)


def gradients_of(model, feed, weights, providers):
    """With the operators that the first provider declined."""
    graph = backward(model, "loss/total", weights)
    onnx.checker.check_model(graph)
    if providers[0] == PEER:
        return dict(zip(weights, run_on_peer(graph, feed)[1:])), set()
    session = open_session(graph, providers)
    gradients = dict(zip(weights, session.run(None, feed)[1:]))
    return gradients, {entry.op_type for entry in session.explain().declined}


def check(folder, providers):
    """A status and its details."""
    random, sample = np.random.default_rng(0), store.load_samples(folder)[-1]
    model = onnx.load(folder / store.MODEL)
    weights = with_loss(model, sample.peer, random)
    gradients, declined = gradients_of(model, sample.feed | weights, weights, providers)
    widen(model.graph)
    wide, feed = open_session(model, NUMPY), widened(sample.feed | weights)
    error = slope_error(gradients, wide, feed, random)
    detail = f"{error:.1e}" + f", declined {', '.join(sorted(declined))}" * bool(declined)
    if error < TOLERANCE:
        return "passed", detail
    # The two types may take different sides of a jump, as at a ReLU or a bucket of positions.
    gradients, _ = gradients_of(model, feed, weights, NUMPY if providers[0] == PEER else providers)
    error = slope_error(gradients, wide, feed, random)
    return "float64" if error < TOLERANCE else "wrong", f"{detail}; in float64 {error:.1e}"


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo.gradients", description=__doc__)
    add = parser.add_argument
    add("--providers", type=parse_providers, default="CPUExecutionProvider", help=f"or {PEER}")
    add("--match", type=re.compile, default="", help="a regular expression for folders' names")
    add("--folder", type=Path, default=store.default_root(), help="where exported files are kept")
    given, totals = parser.parse_args(), Counter()
    for path in sorted(given.folder.glob(f"transformers/*/*/{store.MODEL}")):
        name = path.parent.relative_to(given.folder).as_posix()
        if not given.match.search(name):
            continue
        try:
            status, detail = check(path.parent, given.providers)
        except Exception as error:
            status, detail = "failed", textwrap.shorten(f"{type(error).__name__}: {error}", 400)
        totals[status] += 1
        print(f"{status:7} {name}  {detail}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in totals.most_common()))
    return int(not totals or bool(totals["wrong"] + totals["failed"]))


if __name__ == "__main__":
    sys.exit(main())
