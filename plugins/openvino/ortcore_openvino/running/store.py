"""A session's compiled models in the cache folder."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore.plugin import Array, BlobCache, Context, cache_key, code_digest
from ortcore_openvino import sdk
from ortcore_openvino.device import Target
from ortcore_openvino.running.compiled import CompiledModel, read_manifest, releasing


class Store:
    def __init__(self, folder: str, target: Target, context: Context) -> None:
        self._cache, self._target, self._context = BlobCache(folder), target, context
        options = dataclasses.asdict(target.options)
        del options["cache_dir"]
        self._setup = [
            *(code_digest("ortcore_openvino"), options),
            *(target.identity(), target.properties(context, {})),
        ]

    def key(self, *parts: Any) -> str:
        return cache_key(self._setup, *parts)

    def fetch(self, key: str, build: Callable[[], CompiledModel]) -> CompiledModel:
        """The stored model, or else the one that `build` makes, which is then stored."""
        found = self._import(self._cache.get(key))
        if found is None:
            found = build()
            try:
                self._cache.put(key, found.to_bytes())
            except RuntimeError as error:
                self._context.log.warning("OpenVINO could not export a model: %s", sdk.brief(error))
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
