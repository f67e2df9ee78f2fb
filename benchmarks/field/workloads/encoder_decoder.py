"""An encoder runs once, and then a decoder whose If picks between its first and later steps."""

import numpy as np

from benchmarks.field.tasks import QUANTIZED_LOGITS, Generation, Workload, cache_names, encoder_of

# Of both Whisper tiny and FLAN-T5 small.
_EMPTY_CACHE = 1, 6, 0, 64

_TO_TRANSLATE = (
    "Translate English to German: The weather is fine today, so we will walk to the old town, "
    "buy some bread and cheese, and eat lunch with our friends by the river."
)


class _EncoderDecoder(Generation):
    opening: tuple[int, ...]
    end: int
    most_tokens: int

    def __init__(self, runtime, encoder, decoder, encoder_feed, decoder_feed):
        super().__init__()
        self._encoder, self._decoder = runtime.open(encoder), runtime.open(decoder)
        self._encoder_feed, self._decoder_feed = encoder_feed, decoder_feed
        self._carry = cache_names(self._decoder)

    def generate(self, choose):
        with self.phase("encode"):
            encoded = self._encoder.run(None, self._encoder_feed)[0]
        with self.phase("decode"):
            return self._decode(encoded, choose)

    def _decode(self, encoded, choose):
        feed = self._decoder_feed | {"encoder_hidden_states": encoded}
        feed |= {past: np.zeros(_EMPTY_CACHE, np.float32) for past in self._carry.values()}
        tokens = []
        while len(tokens) < self.most_tokens and self.end not in tokens:
            feed["input_ids"] = np.array([tokens[-1:] or self.opening], np.int64)
            feed["use_cache_branch"] = np.array([bool(tokens)])
            logits, *presents = self._decoder.run(["logits", *self._carry], feed)
            for past, present in zip(self._carry.values(), presents):
                # Only the first step computes the keys and values of the encoder's output.
                if not tokens or ".decoder." in past:
                    feed[past] = present
            tokens.append(choose(logits[0, -1]))
        return tokens


class Transcription(_EncoderDecoder):
    """Whisper, on two spoken sentences."""

    # Start of transcript, English, transcribe, no timestamps.
    opening, end, most_tokens = (50258, 50259, 50359, 50363), 50257, 40

    def __init__(self, runtime, encoder, decoder, recording):
        super().__init__(runtime, encoder, decoder, {"input_features": np.load(recording)}, {})


class Translation(_EncoderDecoder):
    """FLAN-T5, on one sentence."""

    opening, end, most_tokens = (0,), 1, 32

    def __init__(self, runtime, encoder, decoder, tokenizer):
        ids = np.array([encoder_of(tokenizer)(_TO_TRANSLATE)], np.int64)
        mask = np.ones_like(ids)
        feed = {"input_ids": ids, "attention_mask": mask}
        super().__init__(runtime, encoder, decoder, feed, {"encoder_attention_mask": mask})


def _files(folder, data, suffix=""):
    names = f"encoder_model{suffix}.onnx", f"decoder_model_merged{suffix}.onnx", data
    return tuple(f"{folder}/{name}" for name in names)


WORKLOADS = (
    Workload("whisper_tiny", Transcription, _files("whisper", "mel.npy")),
    Workload(
        "whisper_tiny_int8",
        Transcription,
        _files("whisper", "mel.npy", "_quantized"),
        QUANTIZED_LOGITS,
    ),
    Workload("flan_t5_small", Translation, _files("flan_t5", "tokenizer.json")),
)
