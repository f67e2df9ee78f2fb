"""Magika tells the types of 32 files, one a call."""

import numpy as np

from benchmarks.field.tasks import Calls, Workload

_FILES, _BYTES = 32, 2048


def identify(runtime, model, sample):
    """Each file is a slice of the sample."""
    data = np.fromfile(sample, np.uint8, _FILES * _BYTES).astype(np.int32)
    feeds = [{"bytes": file} for file in data.reshape(_FILES, 1, _BYTES)]
    return Calls(runtime.open(model), feeds)


WORKLOADS = (Workload("magika", identify, ("magika.onnx", "whisper/tokenizer.json")),)
