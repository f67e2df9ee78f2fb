"""Opening a session from its stored plan and executable, without reading its graph.

An entry is two blobs. One has what calls need, and is checked when the session opens. The other has
the model, for a declined call or a pickle, and is only mapped until then.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortcore.api.installation import installation_digest
from ortcore.api.mapped_pickle import dump_blobs, load_blob
from ortcore.contract.cache import BlobCache, cache_key
from ortcore.contract.errors import Fail, OrtcoreError
from ortcore.contract.executable import Executable
from ortcore.contract.lazy import import_onnx_ir
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import Interface, PartitionStep, Plan
from ortcore.contract.provider import Provider
from ortcore.contract.threads import side_by_side
from ortcore.graph.digests import file_digest
from ortcore.graph.files import confined_path
from ortcore.planning import discovery
from ortcore.planning.selection import ProviderRequest, Selection, StartedProvider
from ortcore.planning.settings import Settings
from ortcore.runtime.compiled import CompiledStage
from ortcore.runtime.engine import Engine
from ortcore.runtime.program import Program
from ortcore.runtime.report import Explanation, OperatorEntry
from ortcore.runtime.stage import Call, Stage

if TYPE_CHECKING:
    from ortcore.graph.model import Model
    from ortcore.planning.opening import ModelEngine


@dataclass(frozen=True)
class _Entry:
    # By location: the digests of the model's external data.
    data_files: Mapping[str, str]
    model_key: str
    interface: Interface
    plan: Plan
    operators: list[OperatorEntry]
    provider: type[Provider]
    options: Any
    executable: object
    # What `get_provider_options()` reports, and whether other providers stand behind this one.
    reported: dict[str, dict[str, str]]
    has_fallback: bool


class SessionCache:
    """For one model file and one set of choices. Make it before the file is read."""

    def __init__(
        self, cache: BlobCache, path: Path, requests: Sequence[ProviderRequest], settings: Settings
    ) -> None:
        self._cache, self._path = cache, path.absolute()
        self._requests, self._settings = requests, settings
        self._status = _identity(path)
        self._choices = cache_key(
            installation_digest(cache),
            os.environ.get(discovery.PLUGINS_VARIABLE),
            [(name, {k: repr(v) for k, v in options.items()}) for name, options, _ in requests],
            *map(dict, (settings.config, settings.dimensions, settings.denotations)),
        )

    def _key(self) -> str:
        return cache_key(self._choices, file_digest(self._path, self._cache))

    def _data_digest(self, location: str) -> str:
        return file_digest(confined_path(self._path.parent, location), self._cache)

    def _has_data_of(self, entry: _Entry) -> bool:
        return all(self._data_digest(at) == digest for at, digest in entry.data_files.items())

    def open(self) -> "CachedEngine | None":
        # Most providers store nothing, and their users should not pay for a digest of the model.
        if not self._cache.is_private or self._cache.get(self._choices) is None:
            return None
        try:
            if (blob := self._cache.get(key := self._key())) is None:
                return None
            entry: _Entry = load_blob(blob)
            if not self._has_data_of(entry):
                return None
        except (OSError, OrtcoreError):
            return None  # Loading the model reports it.
        checked_model = self._cache.get_unchecked(entry.model_key)
        provider = entry.provider(entry.options)
        executable = checked_model and provider.restore(entry.executable, self._settings.threads)
        if not checked_model or not executable:
            provider.close()
            return None

        def read_model() -> "Model":
            import_onnx_ir()
            from ortcore.graph.flat import unflatten
            from ortcore.graph.model import Model, load

            if (stored := checked_model()) is not None:
                graph = unflatten(*load_blob(blob, stored))
            else:
                graph = load(self._path).graph
                if self._key() != key or not self._has_data_of(entry):
                    raise Fail(
                        f"The session's copy of its model in {self._cache.folder} is damaged, and "
                        "the model's file has changed. Open the session again."
                    )
            return Model(**vars(entry.interface), graph=graph, path=self._path)

        return CachedEngine(entry, provider, executable, read_model, self._requests, self._settings)

    def store(self, engine: "ModelEngine", data_files: Mapping[str, tuple[int, int]]) -> None:
        """Keep the session if it is one partition, on its first provider, and that can store it.

        Args:
            data_files: the size and time of each external data file when it was read.
        """
        from ortcore.graph.flat import flatten, weights_of
        from ortcore.graph.simplify import expansions_for

        (provider, _), *later = engine.selection.started
        stage, *more = engine.program.children() or [engine.program]
        if (
            more
            or not isinstance(stage, CompiledStage)
            or stage.entry.provider != provider.name
            or engine.transfers.memories
            or not engine.selection.options.keys() >= {request.name for request in self._requests}
            # Expansions follow rules that the user may change, and that no key covers.
            or expansions_for(engine.reusable_model().graph, discovery.catalog().operators)
            or (stored := stage.executable.stored()) is None
        ):
            return
        with contextlib.suppress(OSError, OrtcoreError):
            key, digests = self._key(), {at: self._data_digest(at) for at in data_files}
            folder = self._path.parent
            now = {at: _identity(confined_path(folder, at))[:2] for at in data_files}
            if now != data_files or _identity(self._path) != self._status:
                return  # The digests may not be of what was read.
            entry = _Entry(
                digests,
                os.urandom(16).hex(),
                engine.interface,
                engine.program.plan,
                engine.explain().operators,
                type(provider),
                provider.options,
                stored,
                engine.selection.options,
                bool(later),
            )
            graph = engine.reusable_model().graph
            first, second = dump_blobs(entry, (flatten(graph), weights_of(graph)))
            if sum(map(len, (*first, *second))) < self._cache.max_bytes:
                blobs = {entry.model_key: second, key: first}.items()
                side_by_side([functools.partial(self._cache.put, k, *b) for k, b in blobs], 2)
                self._cache.put(self._choices, b"")


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class CachedEngine(Engine):
    """Has the members of `ModelEngine` that sessions use. It reads the model only if it must."""

    def __init__(
        self,
        entry: _Entry,
        provider: Provider,
        executable: Executable,
        read_model: Callable[[], "Model"],
        requests: Sequence[ProviderRequest],
        settings: Settings,
    ) -> None:
        self.settings = settings
        self.selection = Selection([StartedProvider(provider, listed=True)], entry.reported)
        self.reusable_model = functools.cache(read_model)
        self._entry, self._executable, self._requests = entry, executable, requests
        self._helpers: dict[bool, ModelEngine] = {}
        self._opening = threading.RLock()
        super().__init__(entry.interface, Transfers(()), self._program_for)

    def _program_for(self, departures: tuple[str, ...]) -> tuple[Program, Call]:
        if departures:
            return self._helper(for_fallback=False).program_for(departures)
        program = Program(self._entry.plan, self._restored, self.transfers)
        return program, program.__call__

    def _restored(self, step: PartitionStep) -> Stage:
        def fallback() -> Stage:
            return self._helper(for_fallback=True).program

        allowed = self._entry.has_fallback
        return CompiledStage(self._executable, HOST, step.entry, fallback, allowed=allowed)

    @functools.cached_property
    def model(self) -> "Model":
        from ortcore.planning.preparation import make_context, prepare

        loaded = self.reusable_model()
        return prepare(loaded, self.settings, make_context(self.settings, loaded))

    def _helper(self, *, for_fallback: bool) -> "ModelEngine":
        """An engine of the whole model, or of the partition alone on the later providers."""
        from ortcore.graph.cut import extract
        from ortcore.planning.opening import ModelEngine

        with self._opening:
            if for_fallback not in self._helpers:
                model, settings = self.reusable_model(), self.settings
                if for_fallback:
                    (step,) = self._entry.plan.steps
                    assert isinstance(step, PartitionStep)
                    graph = self.model.graph
                    made = [value for node in graph for value in node.outputs]
                    values = {value.name: value for value in (*graph.inputs, *made)}
                    sides = step.entry.outputs, step.entry.inputs
                    part = extract(list(graph), *([values[n] for n in side] for side in sides))
                    model = model.with_graph(part)
                    settings = replace(settings, passed_over=step.entry.provider)
                self._helpers[for_fallback] = ModelEngine(model, self._requests, settings)
            return self._helpers[for_fallback]

    def explain(self) -> Explanation:
        return replace(super().explain(), operators=self._entry.operators)

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        for helper in self._helpers.values():
            helper.close()
        self.selection.close()
        for name in ("reusable_model", "model", "_entry", "_executable", "_helpers"):
            vars(self).pop(name, None)
