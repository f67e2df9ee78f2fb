"""What every tool works on: a model, its providers and its settings."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import onnx_ir as ir

from ortcore.frontend import (
    Model,
    ModelEngine,
    ProviderRequest,
    RunContext,
    Settings,
    Source,
    Value,
    as_operator,
    load,
    make_context,
    prepare,
    requests_from,
)
from ortcore_cli.tools.timing import WARM_UP, time_calls

Feed: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Setup:
    model: Model
    requests: Sequence[ProviderRequest]
    settings: Settings

    @classmethod
    def parse(
        cls,
        source: Source,
        providers: Any,
        custom_ops: Iterable[Any] = (),
        settings: Settings | None = None,
    ) -> Self:
        """From a user's arguments. Tools compare providers, so ORTCORE_PROVIDERS is ignored."""
        settings = settings or Settings()
        settings = replace(settings, operators=[*settings.operators, *map(as_operator, custom_ops)])
        return cls(load(source), requests_from(providers, environment=False), settings)

    def on(self, *requests: ProviderRequest) -> Self:
        return replace(self, requests=requests)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    def with_graph(self, graph: ir.Graph) -> Self:
        return replace(self, model=self.model.with_graph(graph))

    def prepared(self) -> Self:
        """With the graph as providers see it."""
        context = make_context(self.settings, self.model)
        return replace(self, model=prepare(self.model, self.settings, context))

    def open(self) -> contextlib.closing[ModelEngine]:
        return contextlib.closing(ModelEngine(self.model, self.requests, self.settings))

    def outputs(self, *feeds: Feed) -> list[list[Value]]:
        with self.open() as engine:
            return run_feeds(engine, *feeds)


def run_feeds(engine: ModelEngine, *feeds: Feed) -> list[list[Value]]:
    return [engine.run(None, feed, RunContext()) for feed in feeds]


def warm_up(engine: ModelEngine, *feeds: Feed) -> None:
    """Repeat the calls until the providers have finished specializing for recurring shapes."""
    time_calls(lambda: run_feeds(engine, *feeds), *WARM_UP)
    engine.program.settle()
    run_feeds(engine, *feeds)


def as_providers(requests: Iterable[ProviderRequest]) -> list[Any]:
    """A `providers` list to hand to the user."""
    return [(r.kind or r.name, r.options) if r.options else r.kind or r.name for r in requests]
