"""A Llama with seeded 4-bit weights, in the form that onnxruntime-genai's builder writes."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node

from ortcore.testing import make_model

_BLOCK, _MICROSOFT = 32, "com.microsoft"


class Llama(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    positions: int = 2048

    @property
    def head_size(self):
        return self.width // self.heads

    @property
    def carry(self):
        kinds = [f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value")]
        return {f"present.{kind}": f"past_key_values.{kind}" for kind in kinds}

    def empty_cache(self, dtype, length=0, batch=1):
        shape = batch, self.kv_heads, length, self.head_size
        return {name: np.zeros(shape, dtype) for name in self.carry.values()}


SMOLLM2 = Llama(30, 576, 9, 3, 1536, 49152)
TINY = Llama(2, 32, 2, 1, 64, 96)


def feed_for(tokens, seen):
    """For the tokens after the first `seen`."""
    return {
        "input_ids": np.array([tokens[seen:]], np.int64),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
    }


class _Writer:
    def __init__(self, dtype):
        self.dtype, self.nodes, self.constants = dtype, [], {}
        self.random = np.random.default_rng(0)

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def node(self, op_type, *operands, outputs=None, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        outputs = outputs or [f"v{len(self.nodes)}"]
        self.nodes.append(make_node(op_type, inputs, outputs, **attributes))
        return outputs[0]

    def uniform(self, low, high, *shape):
        return (low + (high - low) * self.random.random(shape, np.float32)).astype(self.dtype)

    def linear(self, x, before, after, **more):
        codes = self.random.integers(0, 256, (after, before // _BLOCK, _BLOCK // 2), np.uint8)
        scales = self.uniform(-0.3 * before**-0.5, 0.3 * before**-0.5, after, before // _BLOCK)
        sizes = {"K": before, "N": after, "bits": 4, "block_size": _BLOCK}
        return self.node("MatMulNBits", x, codes, scales, domain=_MICROSOFT, **sizes, **more)

    def add_and_normalize(self, x, y, width):
        """The normalized sum, and the sum."""
        outputs = [f"normal{len(self.nodes)}", "", "", f"sum{len(self.nodes)}"]
        operands = x, y, self.uniform(0.8, 1.2, width)
        settings = {"outputs": outputs, "domain": _MICROSOFT, "epsilon": 1e-5}
        return self.node("SkipSimplifiedLayerNormalization", *operands, **settings), outputs[3]


def chat_model(llama, dtype=np.float32):
    w, width = _Writer(dtype), llama.width
    count = w.node("ReduceSum", "attention_mask", [1], keepdims=0)
    last = w.node("Cast", w.node("Sub", count, [1]), to=TensorProto.INT32)
    total = w.node("Gather", w.node("Shape", "attention_mask"), 1)
    total = w.node("Cast", total, to=TensorProto.INT32)
    speeds = 1e5 ** -np.linspace(0, 1, llama.head_size // 2, endpoint=False)
    angles = np.outer(np.arange(llama.positions), speeds)
    tables = [w.constant(f(angles).astype(dtype)) for f in (np.cos, np.sin)]

    x = w.node("Gather", w.uniform(-1, 1, llama.vocabulary, width), "input_ids")
    normal = w.node("SimplifiedLayerNormalization", x, w.uniform(0.8, 1.2, width), epsilon=1e-5)
    for layer in range(llama.layers):
        qkv = w.linear(normal, width, (llama.heads + 2 * llama.kv_heads) * llama.head_size)
        presents = [f"present.{layer}.{kind}" for kind in ("key", "value")]
        attended = w.node(
            "GroupQueryAttention",
            *(qkv, "", "", *map(llama.carry.get, presents), last, total, *tables),
            outputs=[f"attended{layer}", *presents],
            domain=_MICROSOFT,
            num_heads=llama.heads,
            kv_num_heads=llama.kv_heads,
            do_rotary=1,
        )
        normal, x = w.add_and_normalize(x, w.linear(attended, width, width), width)
        gate, up = (w.linear(normal, width, llama.inner) for _ in range(2))
        inner = w.node("Mul", w.node("Mul", gate, w.node("Sigmoid", gate)), up)
        normal, x = w.add_and_normalize(x, w.linear(inner, llama.inner, width), width)
    w.linear(normal, width, llama.vocabulary, outputs=["logits"])

    inputs = {
        "input_ids": (np.int64, ["batch", "new"]),
        "attention_mask": (np.int64, ["batch", "all"]),
    }
    outputs = {"logits": (dtype, ["batch", "new", llama.vocabulary])}
    for present, past in llama.carry.items():
        inputs[past] = dtype, ["batch", llama.kv_heads, "seen", llama.head_size]
        outputs[present] = dtype, ["batch", llama.kv_heads, "kept", llama.head_size]
    return make_model(w.nodes, inputs, outputs, w.constants, opset=21)
