"""SmolLM2-135M-Instruct reads a prompt (the prefill), then writes a token a call (the decode)."""

from functools import partial

import numpy as np

from benchmarks.field.tasks import QUANTIZED_LOGITS, Generation, Workload, encoder_of
from benchmarks.field.weights import product_weights
from benchmarks.field.workloads.caches import Arrays, Bound, SharedBuffer, stateful

_LAYERS, _HEADS, _CACHE_HEADS, _HEAD_SIZE = 30, 9, 3, 64

_OPENING = "<|im_start|>user\n"
_REQUEST = "\nWrite a long story about a lighthouse keeper.<|im_end|>\n<|im_start|>assistant\n"
_NOTE = "On day {} the keeper saw {} ships and lit the lamp at dusk."


def _prompt(encode, length):
    """A request, after as much of a logbook as makes `length` tokens."""
    opening, request = encode(_OPENING), encode(_REQUEST)
    logbook = encode(" ".join(_NOTE.format(day, 3 * day % 11) for day in range(1, 90)))
    return opening + logbook[: length - len(opening) - len(request)] + request


class Chat(Generation):
    """A prompt of `context` tokens, and `steps` calls after it."""

    def __init__(self, runtime, model, tokenizer, *, context, steps, cache):
        super().__init__()
        session = runtime.open(model)
        self._cache = cache(runtime, session, _CACHE_HEADS, _HEAD_SIZE)
        self._takes_positions = any(arg.name == "position_ids" for arg in session.get_inputs())
        self._prompt, self._steps = _prompt(encoder_of(tokenizer), context), steps

    def _logits(self, tokens, seen):
        total = seen + len(tokens)
        feed = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
        }
        if self._takes_positions:
            feed["position_ids"] = np.arange(seen, total, dtype=np.int64)[None]
        # A view would keep the logits of the whole prompt alive.
        return self._cache.step(feed)[0, -1].copy()

    def _prefill(self):
        self._cache.clear()
        return self._logits(self._prompt, 0)

    def _decode(self, logits, choose):
        tokens = [choose(logits)]
        with self.phase("decode"):
            for seen in range(len(self._prompt), len(self._prompt) + self._steps):
                tokens.append(choose(self._logits(tokens[-1:], seen)))
        return tokens

    def generate(self, choose):
        with self.phase("prefill"):
            logits = self._prefill()
        return self._decode(logits, choose)


class Continuation(Chat):
    """The decode alone: the prompt is read before the clock starts."""

    _first_logits = None

    def prepare(self):
        if self._first_logits is not None and self._cache.can_rewind:
            self._cache.rewind()
        else:
            self._first_logits = self._prefill()
            self._cache.mark()

    def generate(self, choose):
        return self._decode(self._first_logits, choose)


def _count(model, tokenizer, *, context, steps):
    """The prefill's arithmetic, and the bytes that the decode must read: weights and cache."""
    weights = product_weights(model)
    # A query meets each key up to its own, and then that key's value.
    attention = _LAYERS * _HEADS * 2 * _HEAD_SIZE * context * (context + 1) // 2
    counts = {("prefill", "GFLOP"): 2e-9 * (context * weights.elements + attention)}
    if steps:
        position_bytes = _LAYERS * _CACHE_HEADS * 2 * _HEAD_SIZE * np.float32().nbytes
        positions = sum(range(context + 1, context + steps + 1))
        counts["decode", "GB"] = 1e-9 * (steps * weights.bytes + positions * position_bytes)
    return counts


def _chat(name, folder, context, steps, cache=Arrays, kind=Chat):
    return Workload(
        name,
        partial(kind, context=context, steps=steps, cache=cache),
        (f"{folder}/model.onnx", f"{folder}/tokenizer.json"),
        QUANTIZED_LOGITS if "int4" in folder else Workload.tolerance,
        partial(_count, context=context, steps=steps),
    )


WORKLOADS = (
    _chat("chat_fp32", "smol_fp32", 32, 32),
    _chat("chat_int4", "smol_int4", 32, 32),
    # Its embeddings are 4-bit too, and its cache's head size is symbolic.
    _chat("chat_int4_genai18", "smol_int4_genai18", 32, 32),
    _chat("chat_optimum_fp32", "smol_optimum", 32, 32),
    _chat("chat_int4_bound", "smol_int4", 32, 32, Bound),
    _chat("chat_int4_shared", "smol_int4", 32, 16, SharedBuffer),
    _chat("chat_int4_stateful", "smol_int4", 32, 16, stateful),
    _chat("prefill1000_fp32", "smol_fp32", 1000, 0),
    _chat("prefill1000_int4", "smol_int4", 1000, 0),
    _chat("decode1000_fp32", "smol_fp32", 1000, 16, Arrays, Continuation),
    _chat("decode1000_int4", "smol_int4", 1000, 16, Arrays, Continuation),
    _chat("decode1000_int4_shared", "smol_int4", 1000, 16, SharedBuffer, Continuation),
    _chat("decode1000_int4_stateful", "smol_int4", 1000, 16, stateful, Continuation),
)
