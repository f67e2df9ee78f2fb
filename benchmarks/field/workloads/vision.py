"""Classifying photos, detecting objects, and reading a printed page."""

from functools import partial

import numpy as np

from benchmarks.field.tasks import Calls, Workload

LINE_HEIGHT = 48
# A last digit can move an activation by a whole step, and the layers after it magnify that.
_QDQ_TOLERANCE = 0.3


def look(runtime, model, photos, *, calls):
    """One photo a call."""
    images = np.load(photos)
    feeds = [{"x": images[call % len(images)][None]} for call in range(calls)]
    return Calls(runtime.open(model), feeds)


def _pixels(page):
    channels_first = np.load(page).transpose(2, 0, 1)
    return channels_first.astype(np.float32, order="C") / 127.5 - 1


def find_text(runtime, model, page):
    """On a page of 736 by 960 pixels."""
    return Calls(runtime.open(model), [{"x": _pixels(page)[None]}])


def read_text(runtime, model, page):
    """Two batches of six lines, of different widths. The answer is the characters."""
    pixels = _pixels(page)
    lines = np.stack(np.split(pixels[:, : 12 * LINE_HEIGHT], 12, axis=1))
    feeds = [{"x": lines[:6, ..., :480].copy()}, {"x": lines[6:, ..., :616].copy()}]
    return Calls(runtime.open(model), feeds, lambda outputs: outputs[0].argmax(-1))


def _on_photos(name, calls, tolerance=Workload.tolerance, photos="photos224"):
    files = f"vision/{name}.onnx", f"vision/{photos}.npy"
    return Workload(name, partial(look, calls=calls), files, tolerance)


WORKLOADS = (
    _on_photos("mobilenet_v2", 16),
    _on_photos("mobilenet_v2_qdq", 16, _QDQ_TOLERANCE),
    # It ends in a pool whose window, 1280 by 1280, is far larger than its input.
    _on_photos("efficientnet_b0", 2),
    _on_photos("resnet50_qdq", 4, _QDQ_TOLERANCE),
    _on_photos("resnet50_fp16", 4, 1e-2),
    _on_photos("detr", 1, photos="photo480x640"),
    Workload("ocr_detect", find_text, ("ocr/det.onnx", "ocr/page.npy")),
    Workload("ocr_recognize", read_text, ("ocr/rec.onnx", "ocr/page.npy")),
)
