"""The benchmark models' architectures with seeded weights, for machines with no network.

A network is a list of layers, which becomes an ONNX model or a PyTorch function.
"""

import math
from typing import Any, NamedTuple

import numpy as np


class Layer(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    output: str
    weights: tuple[np.ndarray, ...]
    settings: dict[str, Any]


class Network:
    def __init__(self, **inputs):
        self.inputs, self.layers = inputs, []
        self._random = np.random.default_rng(0)

    def weight(self, *shape, scale, mean=0.0):
        # Uniform numbers are several times quicker to draw than normal ones.
        values = self._random.random(shape, np.float32)
        values *= scale * math.sqrt(12)
        values += mean - scale * math.sqrt(3)
        return values

    def layer(self, kind, *inputs, weights=(), **settings):
        self.layers.append(Layer(kind, inputs, f"{kind}_{len(self.layers)}", weights, settings))
        return self.layers[-1].output

    def linear(self, x, before, after):
        weights = self.weight(before, after, scale=before**-0.5), self.weight(after, scale=0.02)
        return self.layer("linear", x, weights=weights)

    def norm(self, x, width):
        weights = self.weight(width, scale=0.1, mean=1), self.weight(width, scale=0.02)
        return self.layer("norm", x, weights=weights)

    def embed(self, ids, count, width):
        return self.layer("embed", ids, weights=(self.weight(count, width, scale=0.5),))

    def conv(self, x, before, after, size, stride=1, pad=None):
        kernel = self.weight(after, before, size, size, scale=1 / (size * math.sqrt(before)))
        weights = kernel, self.weight(after, scale=0.02)
        return self.layer(
            "conv", x, weights=weights, stride=stride, pad=size // 2 if pad is None else pad
        )

    def attend(self, x, width, *mask):
        q, k, v = (self.linear(x, width, width) for _ in range(3))
        return self.linear(
            self.layer("attention", q, k, v, *mask, heads=12, width=width), width, width
        )

    def feed_forward(self, x, width, approximate="none"):
        hidden = self.layer("gelu", self.linear(x, width, 4 * width), approximate=approximate)
        return self.linear(hidden, 4 * width, width)

    def pre_norm_blocks(self, x, count, width, *mask, approximate="none"):
        for _ in range(count):
            x = self.layer("add", x, self.attend(self.norm(x, width), width, *mask))
            x = self.layer("add", x, self.feed_forward(self.norm(x, width), width, approximate))
        return self.norm(x, width)


_TOKENS = np.int64, ["batch", "length"]
_IMAGES = np.float32, ["batch", 3, "height", "width"]


def minilm():
    net = Network(input_ids=_TOKENS, attention_mask=_TOKENS, token_type_ids=_TOKENS)
    mask = net.layer("mask", "attention_mask", causal=False)
    x = net.layer("add", net.embed("input_ids", 30522, 384), net.embed("token_type_ids", 2, 384))
    x = net.layer("add", x, net.embed(net.layer("positions", "input_ids"), 512, 384))
    x = net.norm(x, 384)
    for _ in range(6):
        x = net.norm(net.layer("add", x, net.attend(x, 384, mask)), 384)
        x = net.norm(net.layer("add", x, net.feed_forward(x, 384)), 384)
    return net


def distilgpt2():
    net = Network(input_ids=_TOKENS, attention_mask=_TOKENS)
    mask = net.layer("mask", "attention_mask", causal=True)
    positions = net.embed(net.layer("positions", "input_ids"), 1024, 768)
    x = net.layer("add", net.embed("input_ids", 50257, 768), positions)
    net.linear(net.pre_norm_blocks(x, 6, 768, mask, approximate="tanh"), 768, 50257)
    return net


def vit():
    net = Network(pixel_values=_IMAGES)
    patches = net.conv("pixel_values", 3, 768, 16, stride=16, pad=0)
    weights = net.weight(1, 1, 768, scale=0.5), net.weight(1, 197, 768, scale=0.5)
    x = net.pre_norm_blocks(net.layer("tokens", patches, weights=weights), 12, 768)
    net.linear(net.layer("first_token", x), 768, 1000)
    return net


def resnet50():
    net = Network(pixel_values=_IMAGES)
    x = net.layer("max_pool", net.layer("relu", net.conv("pixel_values", 3, 64, 7, stride=2)))
    channels = 64
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = net.layer("relu", net.conv(x, channels, width, 1))
            y = net.layer("relu", net.conv(y, width, width, 3, stride))
            y = net.conv(y, width, 4 * width, 1)
            shortcut = x if block else net.conv(x, channels, 4 * width, 1, stride)
            x, channels = net.layer("relu", net.layer("add", y, shortcut)), 4 * width
    net.linear(net.layer("average", x), channels, 1000)
    return net


ARCHITECTURES = {build.__name__: build for build in (minilm, distilgpt2, vit, resnet50)}
