"""A model and a session's pickled_choices, as the driver holds them and as workers receive them."""

import contextlib
import sys
import sysconfig
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ray import cloudpickle

from ortcore.errors import InvalidArgument
from ortcore.frontend import (
    ENABLE,
    InputChecker,
    MissingInput,
    Profiler,
    ProviderRequest,
    SessionOptions,
    Settings,
    Source,
    Transfers,
    Value,
    load_model,
    make_context,
    prepare,
    requests_for,
    settings_from,
    weights_of,
)
from ortcore_cluster.planning.planner import Planner

_registry_lock = threading.Lock()


class SessionSpec:
    """Making one needs no vendor SDK and no cluster."""

    def __init__(
        self, source: Source, providers: Sequence[Any] | None, options: SessionOptions | None
    ) -> None:
        self.options = options = options or SessionOptions()
        self.profiler = Profiler() if options.enable_profiling else None
        loaded = load_model(source, options)
        self.requests = requests_for(providers, None, options, loaded)
        self.settings = replace(settings_from(options), log=Settings().log)
        if self.settings.config.get(ENABLE) == "1":
            raise InvalidArgument(f"A cluster session cannot write a model: leave out {ENABLE}.")
        context = make_context(self.settings, loaded)
        self.model = prepare(loaded, self.settings, context)
        self.weights = weights_of(self.model.graph)
        self.planner = Planner(self.model.graph, context)
        self.pickled_choices = _pickled(self.requests, self.settings)
        self._checkers = {p.name: InputChecker(p, Transfers(())) for p in self.model.inputs}

    def checked(self, feed: Mapping[str, Any]) -> dict[str, Value]:
        """The feed as the stages take it. Faults are found here, before anything is sent."""
        if missing := [n for n, c in self._checkers.items() if n not in feed and not c.optional]:
            raise MissingInput(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )
        for name in feed.keys() - self._checkers.keys():
            if any(port.name == name for port in self.model.overridable):
                raise InvalidArgument(
                    f"{name!r} is an initializer, and a cluster's weights are sent once. Replace "
                    "it for the whole session with SessionOptions.add_initializer."
                )
            raise InvalidArgument(
                f"Invalid input name: {name}. The model's inputs are {list(self._checkers)}."
            )
        return {name: checker.convert(feed.get(name)) for name, checker in self._checkers.items()}

    def output_names(self, names: Sequence[str] | None) -> Sequence[str]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names or None, not {names!r}.")
        valid = [port.name for port in self.model.outputs]
        for name in set(names or ()).difference(valid):
            raise InvalidArgument(f"Invalid output name: {name}. The model's outputs are {valid}.")
        return list(names or valid)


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
