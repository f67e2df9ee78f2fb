"""The format of a pickled session.

A pickle spells the module and name of each class and function in it, so those are part of the
format, and `tests/core/api/test_pickles.py` lists them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ortcore.api.options import SessionOptions
from ortcore.contract.errors import InvalidArgument
from ortcore.graph.flat import flatten, unflatten, weights_of
from ortcore.graph.model import Model
from ortcore.graph.types import type_name
from ortcore.planning.selection import ProviderRequest, requests_from

# In version 1, the types of inputs and outputs were objects of onnx_ir.
VERSION = 2


def pack(
    model: Model, requests: Sequence[ProviderRequest], options: SessionOptions
) -> tuple[Any, ...]:
    facts = {name: value for name, value in vars(model).items() if name != "graph"}
    providers = [(request.kind or request.name, request.options) for request in requests]
    return VERSION, flatten(model.graph), weights_of(model.graph), facts, providers, options


def unpack(version: int, *contents: Any) -> tuple[Model, list[ProviderRequest], SessionOptions]:
    if version not in range(1, VERSION + 1):
        raise InvalidArgument(
            f"The session was pickled in format {version}; this ortcore reads up to {VERSION}."
        )
    graph, weights, facts, providers, options = contents
    if version == 1:
        for side in ("inputs", "outputs", "overridable"):
            facts[side] = tuple(replace(port, type=type_name(port.type)) for port in facts[side])
    return Model(graph=unflatten(graph, weights), **facts), requests_from(providers), options
