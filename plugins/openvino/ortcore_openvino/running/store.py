"""A session's compiled models in the cache folder. The first is imported ahead of need."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore.plugin import Array, BlobCache, Context, cache_key, code_digest
from ortcore_openvino import sdk
from ortcore_openvino.device import Target
from ortcore_openvino.running.background import Job
from ortcore_openvino.running.compiled import CompiledModel, read_manifest, releasing

# A smaller model is imported too soon for a head start to show.
_ANTICIPATE_FROM_BYTES = 2**23


class Store:
    def __init__(self, folder: str, target: Target, context: Context) -> None:
        self._cache, self._target, self._context = BlobCache(folder), target, context
        options = dataclasses.asdict(target.options)
        del options["cache_dir"]
        self._setup = [
            *(code_digest("ortcore_openvino"), options),
            *(target.identity(), target.properties(context, {})),
        ]
        # The cache entry that holds the first model's key, and the key that it held last time.
        self._hint_entry: str | None = None
        self._guess: str | None = None
        self._ahead: Job[CompiledModel | None] = Job()

    def key(self, *parts: Any) -> str:
        return cache_key(self._setup, *parts)

    def anticipate(self) -> None:
        """Start importing the compiled model that this ONNX file needed first last time.

        That takes OpenVINO about as long as it takes to prepare the graph and work out the true
        key, which alone decides whether the import is used.
        """
        if self._context.model_path is None:
            return
        self._hint_entry = self.key("first", self._context.model_path)
        if (noted := self._cache.get(self._hint_entry)) is not None:
            self._guess = bytes(noted).decode()
            # Checked here, since the other thread would wait for the GIL after every piece.
            self._ahead.start(functools.partial(self._import, self._cache.get(self._guess)))

    def fetch(self, key: str, build: Callable[[], CompiledModel]) -> CompiledModel:
        """The stored model, or else the one that `build` makes, which is then stored."""
        hint_entry, guess, ahead = self._hint_entry, self._guess, self._ahead
        self._hint_entry, self._guess, self._ahead = None, None, Job()
        # The import has not begun if the thread is busy for another session.
        ahead.cancel()
        found = (ahead.wait() if key == guess else None) or self._import(self._cache.get(key))
        if found is None:
            found = build()
            try:
                self._cache.put(key, found.to_bytes())
            except RuntimeError as error:
                self._context.log.warning("OpenVINO could not export a model: %s", sdk.brief(error))
        is_large = found.manifest.own_bytes >= _ANTICIPATE_FROM_BYTES
        if hint_entry and key != guess and (guess or is_large):
            self._cache.put(hint_entry, key.encode())
        return found

    def _import(self, data: memoryview | None) -> CompiledModel | None:
        try:
            return None if data is None else load(data, self._target, self._context)
        except (ValueError, RuntimeError) as error:
            self._context.log.info("OpenVINO could not use a cached model: %s", error)
            return None


def load(data: bytes | memoryview, target: Target, context: Context) -> CompiledModel:
    manifest, size = read_manifest(data)
    blob: Array = np.frombuffer(data, np.uint8, size)
    tensor = sdk.openvino().Tensor(sdk.shareable(blob), True)
    properties = target.properties(context, manifest.properties)
    make = functools.partial(sdk.core().import_model, tensor, target.name, properties)
    with releasing([blob]):
        return CompiledModel(make(), make, manifest, tensor, sources=[blob])
