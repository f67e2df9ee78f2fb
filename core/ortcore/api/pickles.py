"""The format of a pickled session.

A pickle spells the module and name of each class and function in it, so those are part of the
format, and `tests/core/api/test_pickles.py` lists them.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from ortcore.api.options import SessionOptions
from ortcore.contract.errors import InvalidArgument
from ortcore.contract.operators import Operator
from ortcore.graph import schemas
from ortcore.graph.custom_operators import infer_like_first_input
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


def resolve_version_1_names(unpickle: Callable[..., Any]) -> None:
    """Put back the names that such pickles spell and that have since moved."""
    for module, name, value in (
        ("ortcore.api.handle", "_unpickle", unpickle),
        ("ortcore.custom", "_infer", infer_like_first_input),
        (schemas.__name__, "Operator", Operator),
    ):
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
