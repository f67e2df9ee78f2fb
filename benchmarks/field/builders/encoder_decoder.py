"""Whisper tiny with a recording to transcribe, and FLAN-T5 small."""

import numpy as np

from benchmarks.field.builders.sources import from_hub, from_optimum
from benchmarks.field.workloads.speech import piper_feed
from benchmarks.turns import ONNXRUNTIME, open_runtime

_WHISPER = "Xenova/whisper-tiny"
_WHISPER_MODELS = [
    f"{part}{suffix}.onnx"
    for part in ("encoder_model", "decoder_model_merged")
    for suffix in ("", "_quantized")
]
_PIPER_HERTZ, _WHISPER_HERTZ = 22050, 16000


def whisper(out, have):
    for name in _WHISPER_MODELS:
        from_hub(_WHISPER, f"onnx/{name}", out / "whisper" / name)


def whisper_tokenizer(out, have):
    from_hub(_WHISPER, "tokenizer.json", out / "whisper/tokenizer.json")


def recording(out, have):
    """The log-mel spectrogram of what Piper says."""
    from scipy.signal import resample_poly
    from transformers import WhisperFeatureExtractor

    piper = open_runtime(ONNXRUNTIME, have("piper/model.onnx"))
    spoken = piper.run(None, piper_feed(np.load(have("piper/ids.npy"))))[0]
    audio = resample_poly(spoken.ravel(), _WHISPER_HERTZ, _PIPER_HERTZ)
    features = WhisperFeatureExtractor()(audio, sampling_rate=_WHISPER_HERTZ, return_tensors="np")
    np.save(out / "whisper/mel.npy", features.input_features.astype(np.float32))


def flan_t5(out, have):
    from_optimum("google/flan-t5-small", "text2text-generation-with-past", out / "flan_t5")


RECIPES = {
    whisper: [f"whisper/{name}" for name in _WHISPER_MODELS],
    whisper_tokenizer: ["whisper/tokenizer.json"],
    recording: ["whisper/mel.npy"],
    flan_t5: [
        "flan_t5/encoder_model.onnx",
        "flan_t5/decoder_model_merged.onnx",
        "flan_t5/tokenizer.json",
    ],
}
