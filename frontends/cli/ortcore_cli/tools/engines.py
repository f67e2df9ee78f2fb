"""Opening models for the tools, which choose providers themselves and ignore ORTCORE_PROVIDERS."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore.frontend import (
    Engine,
    Model,
    Port,
    RunContext,
    Settings,
    Source,
    Value,
    as_operator,
    dims,
    load,
    requests_from,
)

Feed: TypeAlias = Mapping[str, Any]


def as_model(source: "Source | Model") -> Model:
    return source if isinstance(source, Model) else load(source)


def with_custom_ops(settings: Settings | None, functions: Iterable[Any]) -> Settings:
    settings = settings or Settings()
    return replace(settings, operators=[*settings.operators, *map(as_operator, functions)])


def opened(
    model: Model, providers: Sequence[Any] | None, settings: Settings
) -> contextlib.closing[Engine]:
    return contextlib.closing(Engine(model, requests_from(providers, environment=False), settings))


def outputs_of(
    model: Model, providers: Sequence[Any] | None, settings: Settings, feeds: Sequence[Feed]
) -> list[list[Value]]:
    with opened(model, providers, settings) as engine:
        return [engine.run(None, feed, RunContext()) for feed in feeds]


def port_of(value: ir.Value) -> Port:
    return Port(str(value.name), value.type, dims(value))


def with_graph(model: Model, graph: ir.Graph) -> Model:
    """`model` with another prepared graph, such as a part of its own."""
    inputs, outputs = tuple(map(port_of, graph.inputs)), tuple(map(port_of, graph.outputs))
    return replace(model, graph=graph, inputs=inputs, outputs=outputs, overridable=())
