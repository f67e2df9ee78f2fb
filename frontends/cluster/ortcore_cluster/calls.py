"""Waiting for remote calls, never without a limit."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ortcore.errors import Fail

Key = TypeVar("Key")
Ref: TypeAlias = Any

# How often a waiting thread looks whether its session was closed.
POLL_SECONDS = 0.2

_FULL = (ObjectStoreFullError, OutOfDiskError)


class Lost(Fail):
    """An actor or a node died, or stopped answering."""


class NoRoom(Fail):
    """A node's object store is full. Its actors are sound, and others would fare no better."""


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def stop_if_closed(closed: threading.Event) -> None:
    if closed.is_set():
        raise Fail("The session is closed.")


def _no_room(error: Exception) -> NoRoom:
    where = ", and so is the disk that it spills to" if isinstance(error, OutOfDiskError) else ""
    return NoRoom(
        f"A node's Ray object store is full{where}. Free some space there, use smaller batches, "
        "or start the node with a larger --object-store-memory."
    )


@contextlib.contextmanager
def sending() -> Iterator[None]:
    """For calls whose arguments pass through this node's object store."""
    try:
        yield
    except _FULL as error:
        raise _no_room(error) from None


def fetch(ref: Ref, timeout: float | None) -> Any:
    """A call's result, or as a value the exception that it raised, or `Lost` or `NoRoom`."""
    try:
        return ray.get(ref, timeout=timeout)
    except RayError as error:
        cause = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if not isinstance(cause, RayError):
            return cause
        if isinstance(cause, _FULL):
            return _no_room(cause)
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
