"""InferenceSession."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortcore.api.options import SessionOptions
from ortcore.engine import Engine
from ortcore.graph.model import Port, load
from ortcore.graph.source import Source
from ortcore.graph.types import type_name
from ortcore.lineup import requests_from
from ortcore.provider import RunContext
from ortcore.report import Explanation


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, type_name(port.type), list(port.shape or ()))


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
    ) -> None:
        settings = (sess_options or SessionOptions())._settings()
        self._engine = Engine(load(path_or_bytes), requests_from(providers), settings)
        weakref.finalize(self, self._engine.close).atexit = False

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        return self._engine.run(output_names, input_feed, RunContext())

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._engine.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._engine.model.outputs]

    def get_providers(self) -> list[str]:
        return list(self._engine.lineup.options)

    def explain(self) -> Explanation:
        """What runs where, and why each provider declined what it did."""
        return self._engine.explain()
