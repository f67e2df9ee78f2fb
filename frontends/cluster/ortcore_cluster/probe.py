"""The tasks that run on each node to report its memory, providers and claims."""

import contextlib
import importlib.metadata
import os
import pickle
import platform
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from ortcore.errors import EPFail, Fail, FallbackWarning, InvalidArgument
from ortcore.frontend import Port, local_inventory, make_context, start
from ortcore_cluster.planning.offers import Offer, Outline, infer_missing_types, make_offer

BUDGET_VARIABLE = "ORTCORE_WEIGHT_BUDGET"

# Compiling usually makes a second copy of the weights, and activations need room too.
_SHARE_OF_FREE_MEMORY = 0.4
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Capabilities:
    """What one node can do for one model."""

    offer: Offer
    budget: int
    # The listed providers that started, with their options.
    started: Mapping[str, Mapping[str, str]]
    devices: Mapping[str, str]
    # Why the other listed providers did not start.
    problems: tuple[str, ...]
    # Types that the outline lacked.
    types: Sequence[Port]


def version() -> str:
    return importlib.metadata.version("ortcore")


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if not match:
        raise InvalidArgument(
            f"{BUDGET_VARIABLE} is {text!r}, but must be a size such as 150MB or 1.5GB."
        )
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def weight_budget(memory_limit: float) -> int:
    """`memory_limit` is Ray's figure for the node, which heeds a container's limit."""
    if text := os.environ.get(BUDGET_VARIABLE, "").strip():
        return parse_size(text)
    return int(_SHARE_OF_FREE_MEMORY * min(psutil.virtual_memory().available, memory_limit))


def probe_machine(memory_limit: float) -> dict[str, Any]:
    memory = psutil.virtual_memory()
    versions = {name: importlib.metadata.version(name) for name in ("ortcore", "ray", "numpy")}
    return {
        "platform": platform.platform(),
        "versions": {**versions, "python": platform.python_version()},
        "memory_bytes": memory.total,
        "free_memory_bytes": memory.available,
        "weight_budget": weight_budget(memory_limit),
        **local_inventory(),
    }


def probe_model(
    memory_limit: float, driver_version: str, pickled_choices: bytes, outline: Outline
) -> Capabilities:
    """Start the session's providers and ask them for their claims."""
    if version() != driver_version:
        raise EPFail(f"it has ortcore {version()}, and the driver has {driver_version}")
    budget = weight_budget(memory_limit)
    try:
        requests, settings = pickle.loads(pickled_choices)
    except ImportError as error:
        raise Fail(f"it cannot load the session's operators or providers: {error}") from None
    graph, context = outline.graph(), make_context(settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        selection = start(requests, strict=settings.strict, operators=settings.operators)
        with contextlib.closing(selection):
            offer = make_offer(graph, selection, requests, context)
            devices = {entry.provider.name: entry.provider.device for entry in selection.started}
    problems = tuple(str(entry.message) for entry in caught if entry.category is FallbackWarning)
    types = infer_missing_types(graph, context)
    return Capabilities(offer, budget, selection.options, devices, problems, types)
