"""Waiting for remote calls, never without a limit."""

import threading
import time
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ortcore.errors import Fail

Key = TypeVar("Key")
Ref: TypeAlias = Any

# How often a waiting thread looks whether its session was closed.
POLL_SECONDS = 0.2


class Lost(Fail):
    """An actor or a node died, or stopped answering."""


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def stop_if_closed(closed: threading.Event) -> None:
    if closed.is_set():
        raise Fail("The session is closed.")


def fetch(ref: Ref, timeout: float) -> Any:
    """The result of a finished call, or as a value the exception that it raised, or `Lost`."""
    try:
        return ray.get(ref, timeout=timeout)
    except RayError as error:
        cause = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if not isinstance(cause, RayError):
            return cause
        first_line = str(cause).strip().partition("\n")[0]
        return Lost(f"{type(cause).__name__}: {first_line}")


def gather(calls: Mapping[Key, Ref], timeout: float, closed: threading.Event) -> dict[Key, Any]:
    """What `fetch` gives for each call. One that is not done in time is `Lost`."""
    deadline = time.monotonic() + timeout
    waiting = list(calls.values())
    while waiting and time.monotonic() < deadline:
        stop_if_closed(closed)
        _, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=POLL_SECONDS)
    late = Lost(f"no answer within {timeout:g} s")
    return {key: late if ref in waiting else fetch(ref, timeout) for key, ref in calls.items()}
