"""Compare every weight's gradient with PyTorch's. It needs the `export` dependency group.

Each model is exported with its weights under their own names, and without folding its batch
normalizations. The error of a weight is the largest difference over the largest entry of PyTorch's
gradient in float64. A gradient that is zero in theory, as that of the keys' bias is, has no scale
of its own, and takes that of the median weight.

Rounding to float32 takes a few ReLUs to the other side of zero, where the gradient jumps. So a
model that has ReLUs is judged against a run of PyTorch in which the same units are on.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers

import ortcore
from benchmarks import models
from ortcore.planning.selection import parse_providers
from ortcore.training import backward

TOLERANCE = 1e-4
# A gradient so much smaller than the median weight's is float64's rounding.
ZERO = 1e-9
SOURCES = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": ("AutoModelForImageClassification", models.EXPORTED["resnet50"]),
    "vit": ("AutoModelForImageClassification", models.EXPORTED["vit"]),
    "distilgpt2": ("AutoModelForCausalLM", models.EXPORTED["distilgpt2"]),
}


class Loss(torch.nn.Module):
    """Cross-entropy over the last axis of the model's first output."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, labels, *inputs):
        scores = self.model(**dict(zip(self.names, inputs)))[0]
        return torch.nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


def inputs_for(name, batch, length):
    feed = models.feed(name, batch, length, seed=batch)
    if "attention_mask" in feed:
        feed["attention_mask"][0, length - 3 :] = 0
    shape = feed["input_ids"].shape if "input_ids" in feed else batch
    return {"labels": np.random.default_rng(0).integers(0, 384, shape), **feed}


def exported(module, example, folder):
    is_text = "input_ids" in example
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, example.values())),
        path := Path(folder, "model.onnx"),
        input_names=list(example),
        output_names=["loss"],
        dynamic_axes={
            name: {0: "batch", 1: "length"} if is_text else {0: "batch"} for name in example
        },
        do_constant_folding=False,
        dynamo=False,
        opset_version=17,
    )
    return onnx.load(path)


def pytorch_gradients(module, feed, dtype):
    tensors = (torch.from_numpy(array) for array in feed.values())
    module.to(dtype).zero_grad()
    module(*(x.to(dtype) if x.is_floating_point() else x for x in tensors)).backward()
    return {k: p.grad.numpy().copy() for k, p in module.named_parameters() if p.grad is not None}


def force_relus(model, activations):
    """Have each ReLU pass the same units as it did in another run."""
    masks = (torch.from_numpy(activation > 0) for activation in activations)
    for layer in model.modules():
        if isinstance(layer, torch.nn.ReLU):
            layer.register_forward_hook(lambda _, inputs, y: inputs[0] * next(masks))


def report(label, found, expected):
    scales = {name: abs(gradient).max() for name, gradient in expected.items()}
    gaps = {name: abs(found[name] - gradient).max() for name, gradient in expected.items()}
    usual = statistics.median(scales.values())
    scales = {name: usual if scale < ZERO * usual else scale for name, scale in scales.items()}
    error, worst = max((gaps[name] / scales[name], name) for name in expected)
    print(f"  {label}: {error:.1e} in {worst}; largest difference {max(gaps.values()):.1e}")
    return error


def compare(name, providers):
    kind, repository = SOURCES[name]
    model = getattr(transformers, kind).from_pretrained(repository)
    model.config.use_cache = False
    # The sizes of the run are not those of the export.
    example, feed = inputs_for(name, 1, 9), inputs_for(name, 2, 16)
    module = Loss(model, list(example)[1:]).eval()
    with tempfile.TemporaryDirectory() as folder:
        forward = exported(module, example, folder)
    single = pytorch_gradients(module, feed, torch.float32)
    expected = pytorch_gradients(module, feed, torch.float64)
    relus = [node.output[0] for node in forward.graph.node if node.op_type == "Relu"]
    graph = backward(forward, "loss", expected, outputs=relus)
    del forward
    session = ortcore.InferenceSession(graph, providers=providers)
    results = session.run(None, feed)[1:]
    found, activations = dict(zip(expected, results)), results[len(expected) :]
    print(f"{name}, {len(expected)} weights; {str(session.explain()).splitlines()[0]}")
    del graph, session
    report("PyTorch in float32", single, expected)
    error = report("ortcore", found, expected)
    if relus:
        force_relus(model, activations)
        error = report(
            "with ortcore's ReLUs", found, pytorch_gradients(module, feed, torch.float64)
        )
    return error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gradients", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SOURCES))
    parser.add_argument("--providers", type=parse_providers, default="CPUExecutionProvider")
    given = parser.parse_args()
    passed = [compare(name, given.providers) for name in given.models]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
