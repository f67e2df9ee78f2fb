"""An engine's lifetime: it closes after its last call, and is rebuilt after a fork or pickle."""

from __future__ import annotations

import copy
import ctypes
import importlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ortcore.api.logs import DEFAULT_SEVERITY, logger_for
from ortcore.api.opening import settings_from
from ortcore.api.options import RunOptions, SessionOptions
from ortcore.api.profiling import Profile, profile_for, timing
from ortcore.api.session_cache import CachedEngine
from ortcore.api.values import OrtValue
from ortcore.api.vectors import OrtValueVector
from ortcore.contract.executable import LinkedRun, RunContext
from ortcore.contract.text import multiline
from ortcore.contract.types import Value
from ortcore.planning.selection import ProviderRequest
from ortcore.planning.settings import ENABLE
from ortcore.runtime import forks
from ortcore.runtime.report import Explanation

if TYPE_CHECKING:
    from ortcore.graph.model import Model
    from ortcore.planning.opening import ModelEngine


class OpenSession:
    """Owns an engine. A call holds this object, so the engine outlives every call made on it."""

    engine: ModelEngine | CachedEngine

    def __init__(
        self,
        model: Model | CachedEngine,
        requests: Sequence[ProviderRequest],
        options: SessionOptions,
        profile: Profile | None,
    ) -> None:
        self.profile = profile
        self.requests = requests
        self.options = options
        # Entries that every call gets, as if its RunOptions had them.
        self.run_config: Mapping[str, str] = {}
        # Held to replace this object in its session, or `run_config`. Its replacement shares it.
        self.changing = threading.RLock()
        self._lock = threading.Lock()
        self._inherited: ModelEngine | CachedEngine | None = None
        self._start(model, options)

    def _start(self, model: Model | CachedEngine, options: SessionOptions) -> None:
        began = time.perf_counter()
        engine = model if isinstance(model, CachedEngine) else self._planned(model, options)
        self._finalizer = weakref.finalize(self, engine.close)
        self._finalizer.atexit = False
        self.engine = engine
        _open_sessions.add(self)
        if self.profile:
            self.profile.write_when_dropped()
        if engine.settings.log.isEnabledFor(logging.INFO):
            seconds = time.perf_counter() - began
            engine.settings.log.info(
                multiline(f"Session ready in {seconds:.2f} s.", engine.explain())
            )

    def _planned(self, model: Model, options: SessionOptions) -> ModelEngine:
        from ortcore.planning.opening import ModelEngine

        settings = settings_from(options, self.profile.profiler if self.profile else None)
        with timing(self.profile, "session_initialization"):
            return ModelEngine(model, self.requests, settings)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Value]:
        return self.engine.run(names, feed, self.run_context(options))

    # Libraries call these two on `session._sess`, which in ONNX Runtime is its C++ session.
    def run_with_iobinding(self, binding: Any, options: RunOptions | None = None) -> None:
        binding._run(options)

    def run_with_ort_values(
        self, feed: Mapping[str, OrtValue], names: Sequence[str], options: RunOptions | None = None
    ) -> OrtValueVector:
        return self.as_ort_values(names, self.run(names, feed, options))

    def as_ort_values(self, names: Sequence[str] | None, outputs: list[Value]) -> OrtValueVector:
        ports = self.engine.interface.outputs
        types = {port.name: port.type for port in ports}
        kinds = [types[name] for name in names] if names else [port.type for port in ports]
        return OrtValueVector(OrtValue(value, kind=kind) for value, kind in zip(outputs, kinds))

    def run_context(self, options: RunOptions | None) -> RunContext:
        if options is None:
            return RunContext(None, self.run_config)
        if options.log_severity_level != DEFAULT_SEVERITY:
            log = logger_for(options.log_severity_level, options.logid, self.engine.settings.log)
            log.info("Running with config entries %s.", options._config)
        return LinkedRun(options, {**self.run_config, **options._config})

    def with_providers(self, requests: Sequence[ProviderRequest]) -> OpenSession:
        successor = OpenSession(self.model(), requests, _for_reopening(self.options), self.profile)
        successor.run_config, successor.changing = self.run_config, self.changing
        return successor

    def explain(self) -> Explanation:
        return self.engine.explain()

    def model(self) -> Model:
        return (self._inherited or self.engine).reusable_model()

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels whole: its file may be gone, or on another machine."""
        from ortcore.api import pickles

        contents = pickles.pack(self.model(), self.requests, _for_reopening(self.options))
        return unpickle, contents, {"run_config": self.run_config}

    def _after_fork(self, had_other_threads: bool) -> None:
        self.changing, self._lock = threading.RLock(), threading.Lock()
        engine = vars(self).get("engine")
        if engine is None:
            return
        survives = all(provider.fork_safe for provider, _ in engine.selection.started)
        # Another thread may have held one of the engine's locks, and a profile is the parent's.
        if had_other_threads or not survives or self.profile:
            self._finalizer.detach()
            _never_free(engine)
            self._inherited = engine
            self.profile = None
            del self.engine

    def __getattr__(self, name: str) -> ModelEngine | CachedEngine:
        """In a forked child, `engine` is built again at its first use."""
        if name != "engine":
            raise AttributeError(name)
        with self._lock:
            if "engine" not in vars(self):
                self.profile = profile_for(self.options)
                self._start(self.model(), _for_reopening(self.options))
        return self.engine


def _for_reopening(options: SessionOptions) -> SessionOptions:
    """The options for another engine of a model that is loaded, and saved, already."""
    options = copy.copy(options)
    options._config.pop(ENABLE, None)
    options._initializers, options._files, options._selection = {}, {}, None
    return options


def unpickle(*contents: Any) -> OpenSession:
    from ortcore.api import pickles

    model, requests, options = pickles.unpack(*contents)
    return OpenSession(model, requests, options, profile_for(options))


def _moved(module: str, old_name: str, home: str, name: str) -> None:
    """Resolve a name that pickles of format 1 spell."""

    def find(wanted: str) -> Any:
        if wanted != old_name:
            raise AttributeError(wanted)
        return getattr(importlib.import_module(home), name)

    vars(sys.modules.setdefault(module, ModuleType(module)))["__getattr__"] = find


_moved("ortcore.api.handle", "_unpickle", __name__, "unpickle")
_moved("ortcore.custom", "_infer", "ortcore.graph.custom_operators", "infer_like_first_input")


def _never_free(inherited: object) -> None:
    """A vendor's destructor would wait for threads that the fork left behind, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class _Fork:
    had_other_threads = False

    def before(self) -> None:
        self.had_other_threads = threading.active_count() > 1

    def in_child(self) -> None:
        if self.had_other_threads:
            forks.renew_property_locks()
        for opened in list(_open_sessions):
            opened._after_fork(self.had_other_threads)


_open_sessions: weakref.WeakSet[OpenSession] = weakref.WeakSet()
_fork = _Fork()
forks.on_fork(before=_fork.before, child=_fork.in_child)
