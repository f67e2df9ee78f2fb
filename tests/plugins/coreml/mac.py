"""A stand-in for the native part of coremltools that only a Mac has.

It replaces one class, `_MLModelProxy`, so the plugin and coremltools' own Python run unchanged.
On a Mac nothing is replaced, and the same tests use Core ML.
"""

import gc
import shutil
import sys
import tempfile
import threading
import types
import weakref
from pathlib import Path
from typing import ClassVar

import pytest

from ortcore_coreml import sdk
from tests.plugins.coreml.evaluator import Package
from tests.plugins.coreml.evaluator.rules import need

NAME = "CoreMLExecutionProvider"
IS_REAL = sys.platform == "darwin"

_releasing = threading.Lock()


class Proxy:
    """Fails with RuntimeError, as the native class does."""

    # Core ML keeps the arrays that it was fed, and releases them later without the GIL.
    lingering: ClassVar[list] = []

    def __init__(self, path, compute_units, function_name, hints, asset):
        need(path.endswith(".mlmodelc") and not function_name and asset is None, "not compiled")
        self._path, self._package = Path(path), Package(path)
        self._busy = threading.Lock()
        is_flexible = any(a != b for axes in self._package.ranges().values() for a, b in axes)
        self.may_use_neural_engine = compute_units in ("ALL", "CPU_AND_NE") and (
            not is_flexible or hints.get("reshapeFrequency") == "Infrequent"
        )

    @staticmethod
    def compileModel(path):
        Package(path)
        compiled = Path(tempfile.mkdtemp(".mlmodelc"))
        shutil.copy(Path(path, "Manifest.json"), compiled)
        shutil.copytree(Path(path, "Data"), compiled / "Data")
        return str(compiled)

    def predict(self, feed, state):
        need(self._path.exists(), "the compiled model was removed while in use")
        need(self._busy.acquire(blocking=False), "two threads predict at once")
        try:
            if not all(array.flags.writeable for array in feed.values()):
                raise RuntimeError("value type not convertible")
            self.release_inputs()
            self.lingering.append(list(feed.values()))
            return self._package.predict(feed)
        finally:
            self._busy.release()

    @classmethod
    def release_inputs(cls):
        """What Core ML's own thread may do at any time. Freeing an array there is a crash."""
        with _releasing:
            while cls.lingering:
                watched = [weakref.ref(array) for array in cls.lingering[0]]
                del cls.lingering[0]
                need(
                    all(ref() is not None for ref in watched), "an input was freed without the GIL"
                )


def pretend(patch, version=15):
    if IS_REAL:
        return
    models = sdk.coremltools().models
    native = types.ModuleType("coremltools.libcoremlpython")
    native._MLModelProxy = Proxy
    patch.setitem(sys.modules, native.__name__, native)
    patch.setattr(models._compiled_model, "_MLModelProxy", Proxy)
    for module in (models.utils, models.model, models._compiled_model):
        patch.setattr(module, "_macos_version", lambda: (version, 0))
    patch.setattr(sdk, "macos_version", lambda: version)


def pretend_in_worker():
    pretend(pytest.MonkeyPatch())
    # Each conversion ends with a full collection, which is slow with coremltools' objects in it.
    gc.freeze()
