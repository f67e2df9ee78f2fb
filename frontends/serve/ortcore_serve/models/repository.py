"""Loading, replacing and unloading models while they serve."""

import asyncio
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from ortcore.errors import Fail
from ortcore_serve.errors import NotFound, RequestError, Unavailable, quoted
from ortcore_serve.log import logger
from ortcore_serve.models.catalog import Catalog, Files
from ortcore_serve.models.version import ModelVersion
from ortcore_serve.options import ServerOptions
from ortcore_serve.statistics import Statistics


class Repository:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._catalog = Catalog(options.models)
        # By name and number, the newest first.
        self._serving: dict[str, dict[str, ModelVersion]] = {}
        # The models that were there at the start and have not loaded. The server is not ready.
        self._owed = set(self._catalog.scan())
        self._loading: tuple[str, str] | None = None
        # The class of each version's last error. Its message names paths, so only the log has it.
        self._failures: dict[tuple[str, str], str] = {}
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self.is_stopping = False

    @property
    def is_ready(self) -> bool:
        if self._owed or self.is_stopping or not self._serving:
            return False
        return all(version.is_ready for version in self.versions())

    def versions(self, name: str = "") -> list[ModelVersion]:
        """Those that are serving, of one model or of all."""
        names = [name] if name else sorted(self._serving)
        return [version for each in names for version in reversed(self._serving[each].values())]

    def find(self, name: str, number: str) -> ModelVersion:
        """With no number, the newest."""
        if (versions := self._serving.get(name)) is None:
            if name in self._owed:
                raise Unavailable(f"Model {name!r} has not loaded.")
            raise NotFound(f"No model named {quoted(name)} is loaded.")
        if not number:
            return next(iter(versions.values()))
        if number not in versions:
            raise NotFound(f"Model {name!r} serves no version {quoted(number)}: {list(versions)}.")
        return versions[number]

    async def index(self, *, only_ready: bool) -> list[dict[str, str]]:
        found = await asyncio.to_thread(self._catalog.scan)
        keys = {(name, number) for name, files in found.items() for number in files}
        keys.update((version.name, version.number) for version in self.versions())
        entries = [self._entry(*key) for key in sorted(keys, key=lambda k: (k[0], int(k[1])))]
        return [entry for entry in entries if entry["state"] == "READY" or not only_ready]

    def _entry(self, name: str, number: str) -> dict[str, str]:
        state, reason = "UNAVAILABLE", "unloaded"
        if version := self._serving.get(name, {}).get(number):
            state, reason = ("READY", "") if version.is_ready else (state, "no replica is running")
        elif self._loading == (name, number):
            state, reason = "LOADING", ""
        elif failure := self._failures.get((name, number)):
            reason = f"failed to load ({failure})"
        return {"name": name, "version": number, "state": state, "reason": reason}

    async def start(self) -> None:
        """Raises if a file that was named fails to load, or if every model does."""
        async with self._changing:
            found = self._catalog.scan()
            for name, files in found.items():
                await self._start_model(name, files)
        if not found:
            logger.warning("The repository has no model. Add NAME/VERSION/model.onnx, and load it.")
        elif not self._serving and not self.is_stopping:
            raise Fail("No model could be loaded. The log has the reasons.")

    async def _start_model(self, name: str, files: Files) -> None:
        """An older version stands in for a broken one, as it would have before a restart."""
        loaded: dict[str, ModelVersion] = {}
        for number, path in files.items():
            if self.is_stopping or len(loaded) == self._options.keep_versions:
                break
            try:
                loaded[number] = await self._open(name, number, path)
            except Exception:
                if name in self._catalog.files:
                    raise
        if loaded:
            self._replace(name, loaded)

    async def load(self, name: str) -> None:
        """Read the model's newest versions again. They take over together, or not at all."""
        await asyncio.shield(self._in_background(self._load(name)))

    async def _load(self, name: str) -> None:
        async with self._changing:
            if self.is_stopping:
                raise Unavailable("The server is stopping.")
            files = await self._files_of(name)
            loaded: dict[str, ModelVersion] = {}
            for number in list(files)[: self._options.keep_versions]:
                try:
                    loaded[number] = await self._open(name, number, files[number])
                except Exception as error:
                    await asyncio.gather(*(version.retire() for version in loaded.values()))
                    kind = type(error).__name__
                    message = f"Version {number} of model {name!r} failed to load ({kind})."
                    raise RequestError(message, f"{kind}: {error}") from None
            self._replace(name, loaded)

    async def unload(self, name: str) -> None:
        async with self._changing:
            if name not in self._serving and name not in self._owed:
                await self._files_of(name)
            self._replace(name, {})
            logger.info("Model %r is unloaded.", name)

    async def close(self) -> None:
        async with self._changing:
            for name in list(self._serving):
                self._replace(name, {})
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _files_of(self, name: str) -> Files:
        found = await asyncio.to_thread(self._catalog.scan)
        if name not in found:
            raise NotFound(f"The repository has no model named {quoted(name)}.")
        return found[name]

    async def _open(self, name: str, number: str, path: Path) -> ModelVersion:
        earlier = self._serving.get(name, {}).get(number)
        statistics = earlier.statistics if earlier else Statistics()
        self._loading = name, number
        try:
            version = await ModelVersion.load(name, number, path, statistics, self._options)
        except Exception as error:
            self._failures[name, number] = type(error).__name__
            logger.error("Version %s of model %r failed to load: %s", number, name, error)
            raise
        finally:
            self._loading = None
        self._failures.pop((name, number), None)
        logger.info(
            "Version %s of model %r loaded. Batching is %s.", number, name, version.batching
        )
        return version

    def _replace(self, name: str, versions: dict[str, ModelVersion]) -> None:
        self._owed.discard(name)
        for old in self._serving.pop(name, {}).values():
            self._in_background(old.retire())
        if versions:
            self._serving[name] = versions

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
