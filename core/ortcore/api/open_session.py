"""An engine's lifetime: it closes after its last call, and is built anew by a fork or a pickle."""

import copy
import ctypes
import logging
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ortcore.api.logs import DEFAULT_SEVERITY, logger_for
from ortcore.api.opening import settings_from
from ortcore.api.options import RunOptions, SessionOptions
from ortcore.api.profiling import Profile, profile_for, timing
from ortcore.contract.errors import InvalidArgument
from ortcore.contract.memory import Value
from ortcore.contract.provider import LinkedRun, RunContext
from ortcore.contract.text import multiline
from ortcore.graph.flat import FlatGraph, flatten, unflatten, weights_of
from ortcore.graph.model import Model
from ortcore.graph.nodes import Array
from ortcore.planning import saved_model
from ortcore.planning.opening import Engine
from ortcore.planning.selection import ProviderRequest, requests_from
from ortcore.runtime import forks
from ortcore.runtime.report import Explanation

PICKLE_VERSION = 1


class OpenSession:
    """Owns an engine. A call holds its opened, so the engine outlives every call made on it."""

    engine: Engine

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
        # Held to replace the session's opened or its `run_config`. A successor takes it over.
        self.changing = threading.RLock()
        self._lock = threading.Lock()
        self._inherited: Engine | None = None
        self._start(model, options)

    def _start(self, model: Model, options: SessionOptions) -> None:
        began = time.perf_counter()
        settings = settings_from(options, self.profile.profiler if self.profile else None)
        with timing(self.profile, "session_initialization"):
            engine = Engine(model, self.requests, settings)
        self._finalizer = weakref.finalize(self, engine.close)
        self._finalizer.atexit = False
        self.engine = engine
        _open_sessions.add(self)
        if self.profile:
            self.profile.write_when_dropped()
        if engine.context.log.isEnabledFor(logging.INFO):
            seconds = time.perf_counter() - began
            engine.context.log.info(
                multiline(f"Session ready in {seconds:.2f} s.", engine.explain())
            )

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> list[Value]:
        return self.engine.run(names, feed, self._context(options))

    def execute(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: RunOptions | None
    ) -> tuple[list[Value], Sequence[Value]]:
        return self.engine.execute(names, feed, self._context(options))

    def _context(self, options: RunOptions | None) -> RunContext:
        if options is None:
            return RunContext(None, self.run_config)
        if options.log_severity_level != DEFAULT_SEVERITY:
            log = logger_for(options.log_severity_level, options.logid, self.engine.context.log)
            log.info("Running with config entries %s.", options._config)
        return LinkedRun(options, None, {**self.run_config, **options._config})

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
        model = self.model()
        providers = [(request.kind or request.name, request.options) for request in self.requests]
        graph, weights = flatten(model.graph), weights_of(model.graph)
        facts = {name: value for name, value in vars(model).items() if name != "graph"}
        options = _for_reopening(self.options)
        arguments = PICKLE_VERSION, graph, weights, facts, providers, options
        return _unpickle, arguments, {"run_config": self.run_config}

    def _after_fork(self, had_other_threads: bool) -> None:
        self.changing, self._lock = threading.RLock(), threading.Lock()
        engine = vars(self).get("engine")
        if engine is None:
            return
        survives = all(seat.provider.fork_safe for seat in engine.selection.started)
        # Another thread may have held one of the engine's locks, and a profile is the parent's.
        if had_other_threads or not survives or self.profile:
            self._finalizer.detach()
            _never_free(engine)
            self._inherited = engine
            self.profile = None
            del self.engine

    def __getattr__(self, name: str) -> Engine:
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


def _unpickle(version: int, *state: Any) -> OpenSession:
    if version != PICKLE_VERSION:
        raise InvalidArgument(
            f"The session was pickled in format {version}; this ortcore reads {PICKLE_VERSION}."
        )
    return _rebuild(*state)


def _rebuild(
    graph: FlatGraph,
    weights: Mapping[str, Array],
    facts: Mapping[str, Any],
    providers: Sequence[Any],
    options: SessionOptions,
) -> OpenSession:
    model = Model(graph=unflatten(graph, weights), **facts)
    return OpenSession(model, requests_from(providers), options, profile_for(options))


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
