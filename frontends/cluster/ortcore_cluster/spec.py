"""The driver's description of a session: its prepared model, providers and settings."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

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
from ortcore_cluster.user_code import pickled_by_value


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
        self.constant_outputs = {
            port.name: self.weights[port.name]
            for port in self.model.outputs
            if port.name in self.weights
        }
        self.planner = Planner(self.model.graph, context)
        self.pickled_choices = _pickled(self.requests, self.settings)
        self._checker = FeedChecker(self.model)

    def checked(self, feed: Mapping[str, Any], absent: Collection[str] = ()) -> dict[str, Value]:
        """The feed as the stages take it. Faults are found here, before anything is sent.

        Args:
            absent: inputs that the stages have already.
        """
        ports, checker = self.model.inputs, self._checker
        if absent:
            ports = tuple(port for port in ports if port.name not in absent)
            checker = FeedChecker(replace(self.model, inputs=ports))
        values, initializers = checker.inputs(feed)
        if initializers:
            raise InvalidArgument(
                f"{initializers[0]!r} is an initializer, and a cluster's weights are sent once. "
                "Replace it for the whole session with SessionOptions.add_initializer."
            )
        return {port.name: value for port, value in zip(ports, values)}

    def output_names(self, names: Sequence[str] | None) -> list[str]:
        self._checker.output_positions(names or ())
        return list(names or (port.name for port in self.model.outputs))


def _pickled(requests: Sequence[ProviderRequest], settings: Settings) -> bytes:
    """The user's own operators and providers go by value, so that nodes need not have the file."""
    code: list[Any] = [request.kind for request in requests]
    code += [
        part for operator in settings.operators for part in (operator.function, operator.infer)
    ]
    return pickled_by_value((requests, settings), code, "The session's operators or providers")
