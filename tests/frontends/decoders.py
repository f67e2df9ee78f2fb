"""Tiny decoders with seeded weights, in the forms that exporters write, and their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto
from onnx.helper import make_graph, make_node

from ortcore.testing import make_model

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, POSITIONS = 272, 32, 2, 16, 512
KINDS = "key", "value"


def carry(layers):
    return {f"present.{n}.{k}": f"past_key_values.{n}.{k}" for n in range(layers) for k in KINDS}


class _Builder:
    """`b.MatMul(x, y)` adds a node and gives its output. Numbers become constants."""

    def __init__(self, prefix=""):
        self.nodes, self.constants, self._prefix = [], {}, prefix
        self._random = np.random.default_rng(0)

    def weight(self, rows, columns, scale=None):
        values = self._random.standard_normal((rows, columns)) * (scale or rows**-0.5)
        return values.astype(np.float32)

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        self.constants[name := f"{self._prefix}c{len(self.constants)}"] = operand
        return name

    def __getattr__(self, op_type):
        def add(*operands, outputs=None, **attributes):
            outputs = outputs or [f"{self._prefix}v{len(self.nodes)}"]
            self.nodes.append(
                make_node(op_type, [*map(self._name, operands)], outputs, **attributes)
            )
            return outputs[0]

        return add


def _group_query(b, layer, q, k, v):
    total = b.Cast(b.Gather(b.Shape("attention_mask"), 1), to=TensorProto.INT32)
    last = b.Cast(b.Sub(b.ReduceSum("attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(POSITIONS), 100 ** -np.linspace(0, 1, HEAD_SIZE // 2))
    return b.GroupQueryAttention(
        *(q, k, v, *(f"past_key_values.{layer}.{kind}" for kind in KINDS), last, total),
        *(np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)),
        outputs=[f"attended.{layer}", *(f"present.{layer}.{kind}" for kind in KINDS)],
        domain="com.microsoft",
        num_heads=HEADS,
        kv_num_heads=HEADS,
        do_rotary=1,
    )


def _mask(b, causal):
    """One for all layers, from the length of the first layer's cache."""
    seen = b.Gather(b.Shape("past_key_values.0.key"), 2)
    total = b.Add(seen, b.Gather(b.Shape("input_ids"), 1))
    allowed = b.Cast(b.Unsqueeze("attention_mask", [1, 2]), to=TensorProto.BOOL)
    if causal:
        rows = b.Unsqueeze(b.Range(seen, total, 1), [1])
        allowed = b.And(allowed, b.LessOrEqual(b.Range(0, total, 1), rows))
    return b.Where(allowed, np.float32(0), np.float32(-1e30))


def _spelled(b, layer, q, k, v, mask, cache_type, uses_past):
    def heads(x):
        return b.Transpose(b.Reshape(x, [0, 0, HEADS, HEAD_SIZE]), perm=[0, 2, 1, 3])

    def cache(kind, new):
        whole = heads(new)
        if uses_past:
            past = b.Cast(f"past_key_values.{layer}.{kind}", to=TensorProto.FLOAT)
            whole = b.Concat(past, whole, axis=2)
        b.Cast(whole, outputs=[f"{b._prefix}present.{layer}.{kind}"], to=cache_type)
        return whole

    def rounded(x):
        return b.Cast(b.Cast(x, to=cache_type), to=TensorProto.FLOAT)

    keys = b.Transpose(cache("key", rounded(k)), perm=[0, 1, 3, 2])
    weights = b.Softmax(b.Add(b.Mul(b.MatMul(heads(q), keys), np.float32(0.25)), mask))
    attended = b.MatMul(weights, cache("value", rounded(v)))
    return b.Reshape(b.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def _network(b, layers, attend, *, positions):
    x = b.Gather(b.weight(VOCABULARY, WIDTH, 1), "input_ids")
    if positions:
        x = b.Add(x, b.Gather(b.weight(POSITIONS, WIDTH, 1), "position_ids"))
    for layer in range(layers):
        normal = b.LayerNormalization(x, np.ones(WIDTH, np.float32))
        q, k, v = (b.MatMul(normal, b.weight(WIDTH, WIDTH)) for _ in range(3))
        x = b.Add(x, b.MatMul(attend(layer, q, k, v), 3 * b.weight(WIDTH, WIDTH)))
        inner = b.Tanh(b.MatMul(x, b.weight(WIDTH, 8 * WIDTH)))
        x = b.Add(x, b.MatMul(inner, b.weight(8 * WIDTH, WIDTH)))
    b.MatMul(x, b.weight(WIDTH, VOCABULARY), outputs=[f"{b._prefix}logits"])


def _spelled_network(b, layers, cache_type, *, causal=True, uses_past=True):
    mask = _mask(b, causal)

    def attend(*operands):
        return _spelled(b, *operands, mask, cache_type, uses_past)

    _network(b, layers, attend, positions=True)


def _merged(b, layers, outputs):
    """As in old exports, the branch with a past was traced on one token, and has no causal mask."""
    branches = {}
    for name, uses_past in (("then_branch", True), ("else_branch", False)):
        inner = _Builder(f"{name}/")
        _spelled_network(
            inner, layers, TensorProto.FLOAT, causal=not uses_past, uses_past=uses_past
        )
        results = [onnx.ValueInfoProto(name=f"{name}/{output}") for output in outputs]
        branches[name] = make_graph(inner.nodes, name, [], results)
        b.constants |= inner.constants
    b.If("use_cache_branch", outputs=list(outputs), **branches)


def decoder(form, layers=2):
    """`form` is onnxruntime-genai's "builder", or optimum's "spelled", "half" or "merged"."""
    dtype = np.dtype(np.float16 if form == "half" else np.float32)
    head_size = "kv_cache_dim" if form == "builder" else HEAD_SIZE
    inputs = {
        "input_ids": (np.int64, ["batch", "new"]),
        "attention_mask": (np.int64, ["batch", "all"]),
    }
    outputs = {"logits": (np.float32, ["batch", "new", VOCABULARY])}
    for present, past in carry(layers).items():
        inputs[past] = dtype, ["batch", HEADS, "past_sequence_length", head_size]
        outputs[present] = dtype, ["batch", HEADS, "all", head_size]
    b = _Builder()
    if form == "builder":
        _network(b, layers, lambda *operands: _group_query(b, *operands), positions=False)
    elif form == "merged":
        inputs |= {"position_ids": inputs["input_ids"], "use_cache_branch": (np.bool_, [1])}
        _merged(b, layers, outputs)
    else:
        inputs["position_ids"] = inputs["input_ids"]
        _spelled_network(b, layers, onnx.helper.np_dtype_to_tensor_dtype(dtype))
    return make_model(b.nodes, inputs, outputs, b.constants)


def feed_for(session, tokens, seen=0):
    """For the tokens after the first `seen`, with an empty cache if that is 0."""
    known = {
        "input_ids": np.array([tokens[seen:]]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(seen, len(tokens))[None],
        "use_cache_branch": np.array([seen > 0]),
    }
    feed = {}
    for arg in session.get_inputs():
        if arg.name in known:
            feed[arg.name] = known[arg.name]
        elif not seen:
            dtype = np.float16 if "16" in arg.type else np.float32
            feed[arg.name] = np.zeros((1, HEADS, 0, HEAD_SIZE), dtype)
    return feed


class Oracle:
    """ONNX Runtime, which reads the whole sequence each time."""

    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def output(self, tokens, name="logits"):
        return self.session.run([name], feed_for(self.session, tokens))[0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.output(tokens)[0, -1].argmax()))
        return tokens[len(prompt) :]
