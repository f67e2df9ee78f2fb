"""Text to speech. The answer is the waveform."""

import numpy as np

from benchmarks.field.tasks import Calls, Workload

_FRAME_SAMPLES = 128


def piper_feed(ids):
    # The scales are of the noise, the length and the durations' noise. Noise would vary the answer.
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.shape[1]], np.int64), "scales": scales}


def piper(runtime, model, ids):
    """Two sentences, about 7 s of speech."""
    return Calls(runtime.open(model), [piper_feed(np.load(ids))])


def _spectrum(waveform):
    """The amplitude at each frequency, summed over time."""
    frames = np.lib.stride_tricks.sliding_window_view(waveform, _FRAME_SAMPLES)
    windowed = frames[:: _FRAME_SAMPLES // 4] * np.hanning(_FRAME_SAMPLES)
    return np.abs(np.fft.rfft(windowed)).sum(0)


class Kokoro(Calls):
    """Four words."""

    def __init__(self, runtime, model, ids, style):
        feed = {"input_ids": np.load(ids), "style": np.load(style), "speed": np.ones(1, np.float32)}
        super().__init__(runtime.open(model), [feed])

    def error(self, answer, own):
        """Between spectra: Kokoro sums its pitch into a phase, so rounding shifts the waveform."""
        return super().error(_spectrum(answer), _spectrum(own))


_KOKORO_INPUTS = "kokoro/ids.npy", "kokoro/style.npy"

WORKLOADS = (
    Workload("piper", piper, ("piper/model.onnx", "piper/ids.npy")),
    Workload("kokoro_fp32", Kokoro, ("kokoro/model.onnx", *_KOKORO_INPUTS), 0.05),
    Workload("kokoro_int8", Kokoro, ("kokoro/model_quantized.onnx", *_KOKORO_INPUTS), 0.2),
)
