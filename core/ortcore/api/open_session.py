"""An engine's lifetime: it closes after its last call, and is rebuilt after a fork or pickle."""

import copy
import ctypes
import logging
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ortcore.api import pickles
from ortcore.api.logs import DEFAULT_SEVERITY, logger_for
from ortcore.api.opening import settings_from
from ortcore.api.options import RunOptions, SessionOptions
from ortcore.api.profiling import Profile, profile_for, timing
from ortcore.contract.executable import LinkedRun, RunContext
from ortcore.contract.text import multiline
from ortcore.contract.types import Value
from ortcore.graph.model import Model
from ortcore.planning import saved_model
from ortcore.planning.opening import ModelEngine
from ortcore.planning.selection import ProviderRequest
from ortcore.runtime import forks
from ortcore.runtime.report import Explanation


class OpenSession:
    """Owns an engine. A call holds this object, so the engine outlives every call made on it."""

    engine: ModelEngine

    def __init__(
        self,
        model: Model,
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
        self._inherited: ModelEngine | None = None
        self._start(model, options)

    def _start(self, model: Model, options: SessionOptions) -> None:
        began = time.perf_counter()
        settings = settings_from(options, self.profile.profiler if self.profile else None)
        with timing(self.profile, "session_initialization"):
            engine = ModelEngine(model, self.requests, settings)
        self._finalizer = weakref.finalize(self, engine.close)
        self._finalizer.atexit = False
        self.engine = engine
        _open_sessions.add(self)
        if self.profile:
            self.profile.write_when_dropped()
        if engine.context.log.isEnabledFor(logging.INFO):
            seconds = time.perf_counter() - began
            message = multiline(f"Session ready in {seconds:.2f} s.", engine.explain())
            engine.context.log.info(message)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Value]:
        return self.engine.run(names, feed, self.run_context(options))

    def run_context(self, options: RunOptions | None) -> RunContext:
        if options is None:
            return RunContext(None, self.run_config)
        if options.log_severity_level != DEFAULT_SEVERITY:
            log = logger_for(options.log_severity_level, options.logid, self.engine.context.log)
            log.info("Running with config entries %s.", options._config)
        return LinkedRun(options, {**self.run_config, **options._config})

    def with_providers(self, requests: Sequence[ProviderRequest]) -> "OpenSession":
        successor = OpenSession(self.model(), requests, _for_reopening(self.options), self.profile)
        successor.run_config, successor.changing = self.run_config, self.changing
        return successor

    def explain(self) -> Explanation:
        return self.engine.explain()

    def model(self) -> Model:
        return (self._inherited or self.engine).reusable_model()

    def __reduce__(self) -> tuple[Any, ...]:
        """The model travels whole: its file may be gone, or on another machine."""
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

    def __getattr__(self, name: str) -> ModelEngine:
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
    options._config.pop(saved_model.ENABLE, None)
    options._initializers, options._files, options._selection = {}, {}, None
    return options


def unpickle(*contents: Any) -> OpenSession:
    model, requests, options = pickles.unpack(*contents)
    return OpenSession(model, requests, options, profile_for(options))


pickles.resolve_version_1_names(unpickle)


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


_open_sessions: "weakref.WeakSet[OpenSession]" = weakref.WeakSet()
_fork = _Fork()
forks.on_fork(before=_fork.before, child=_fork.in_child)
