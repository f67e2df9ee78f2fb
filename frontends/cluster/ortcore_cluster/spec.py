"""The driver's description of a session: its prepared model, providers and settings."""

import contextlib
import copy
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ray import cloudpickle

from ortcore import SessionOptions
from ortcore.errors import InvalidArgument
from ortcore.frontend import (
    ENABLE,
    FeedChecker,
    Profiler,
    ProviderRequest,
    Settings,
    Source,
    Value,
    make_context,
    prepare,
    read_arguments,
    weights_of,
)
from ortcore_cluster.planning.planner import Planner

_registry_lock = threading.Lock()


class SessionSpec:
    """Shared by sessions and jobs. Making one needs no vendor SDK and no cluster."""

    def __init__(
        self, source: Source, providers: Sequence[Any] | None, options: SessionOptions | None
    ) -> None:
        self.options = copy.copy(options) or SessionOptions()
        self.profiler = Profiler() if self.options.enable_profiling else None
        loaded, self.requests, settings = read_arguments(source, providers, self.options)
        self.settings = replace(settings, log=Settings().log)
        if self.settings.config.get(ENABLE) == "1":
            raise InvalidArgument(f"A cluster session cannot write a model: leave out {ENABLE}.")
        context = make_context(self.settings, loaded)
        self.model = prepare(loaded, self.settings, context)
        self.weights = weights_of(self.model.graph)
        self.planner = Planner(self.model.graph, context)
        self.pickled_choices = _pickled(self.requests, self.settings)
        self._checker = FeedChecker(self.model)

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Value]:
        """The feed as the stages take it. Faults are found here, before anything is sent."""
        values, initializers = self._checker.inputs(feed)
        if initializers:
            raise InvalidArgument(
                f"{initializers[0]!r} is an initializer, and a cluster's weights are sent once. "
                "Replace it for the whole session with SessionOptions.add_initializer."
            )
        return {port.name: value for port, value in zip(self.model.inputs, values)}

    def output_names(self, names: Sequence[str] | None) -> list[str]:
        self._checker.output_positions(names or ())
        return list(names or (port.name for port in self.model.outputs))


def _pickled(requests: Sequence[ProviderRequest], settings: Settings) -> bytes:
    """The user's own operators and providers go by value, so that nodes need not have the file."""
    code: list[Any] = [request.kind for request in requests]
    code += [
        part for operator in settings.operators for part in (operator.function, operator.infer)
    ]
    with _registry_lock, contextlib.ExitStack() as stack:
        for module in _own_modules(code):
            if module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps((requests, settings))
        except Exception as error:
            raise InvalidArgument(
                f"The session's operators or providers cannot be sent to other nodes: {error}"
            ) from None


def _own_modules(code: Iterable[Any]) -> set[ModuleType]:
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    modules = (sys.modules.get(getattr(item, "__module__", "")) for item in code)
    return {
        module
        for module in modules
        if module
        and not module.__name__.startswith("ortcore")
        and not (getattr(module, "__file__", None) or installed[0]).startswith(installed)
    }
