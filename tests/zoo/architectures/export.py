"""Building a small model from transformers, exporting it, and running it in float64."""

import functools
import inspect
import logging
from unittest import mock

import onnx
import torch
import transformers

from tests.zoo.architectures import inputs, weights
from tests.zoo.case import Sample


class Positional(torch.nn.Module):
    """A model with tensors for arguments and results, the key-value cache among them."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return tuple(self.named_outputs(*tensors).values())

    def named_outputs(self, *tensors):
        given = dict(zip(self.names, tensors))
        past = [given.pop(name) for name in self.names if name.startswith("past.")]
        if past:
            cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
            given |= {"past_key_values": cache, "use_cache": True}
        result = self.model(**given)
        if torch.is_tensor(result):
            return {"output": result}
        outputs = {name: value for name, value in result.items() if torch.is_tensor(value)}
        for number, layer in enumerate(cache.layers if past else ()):
            outputs[f"present.{number}.key"] = layer.keys
            outputs[f"present.{number}.value"] = layer.values
        return outputs


def export(path, class_name, kind, sizes, settings, options, is_free):
    """`sizes` apply where the configuration has them. `options` go to `torch.onnx.export`."""
    logging.disable(logging.ERROR)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = _build(class_name, kind, sizes, settings)
    large_batch = inputs.feed(kind, model.names, inputs.SIZES[0] | {"batch": 32})
    weights.randomize(model, _tensors(large_batch))
    feeds = _feeds(kind, model.names, is_free)
    example = _tensors(next(iter(feeds.values())))

    axes = {
        name: {at: axis for at, axis in enumerate(inputs.KINDS[kind][name]) if type(axis) is str}
        for name in model.names
    }
    if is_free and options["dynamo"]:
        options = options | {"dynamic_shapes": (tuple(axes.values()),)}
    elif is_free:
        options = options | {"dynamic_axes": axes}
    names = {"input_names": model.names, "output_names": list(model.named_outputs(*example))}
    torch.onnx.export(model, example, path, verbose=False, **names, **options)

    # TorchScript drops the inputs that a model ignores.
    kept = [value.name for value in onnx.load(path, load_external_data=False).graph.input]
    return [
        Sample(label, {name: feed[name] for name in kept}, _in_float64(model, feed))
        for label, feed in feeds.items()
    ]


def _build(class_name, kind, sizes, settings):
    model_class = getattr(transformers, class_name)
    fields = inspect.signature(model_class.config_class).parameters
    sizes = {name: size for name, size in sizes.items() if name in fields}
    model = model_class(model_class.config_class(**sizes | settings))
    taken = inspect.signature(model.forward).parameters
    names = [name for name in inputs.KINDS[kind] if name in taken or name.startswith("past.")]
    return Positional(model, names).eval()


def _feeds(kind, names, is_free):
    feed = functools.partial(inputs.feed, kind, names)
    if is_free:
        return {f"batch {sizes['batch']}": feed(sizes) for sizes in inputs.SIZES}
    return {"feed 1": feed(inputs.SIZES[0]), "feed 2": feed(inputs.SIZES[0], padded=False)}


def _tensors(feed):
    return tuple(torch.tensor(value) for value in feed.values())


@torch.no_grad()
def _in_float64(model, feed):
    tensors = [value.double() if value.is_floating_point() else value for value in _tensors(feed)]
    torch.set_default_dtype(torch.float64)
    try:
        # Masks keep float32's lowest value: float64's overflows where a model casts its scores.
        with mock.patch("torch.finfo", return_value=torch.finfo(torch.float32)):
            return [output.numpy() for output in model.double()(*tensors)]
    finally:
        torch.set_default_dtype(torch.float32)
