"""Scanning input files on the nodes that see them, so that their bytes spare the driver."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from ortcore_cluster.calls import Ref, fetch, on_node
from ortcore_cluster.jobs.inputs.source import BadFile
from ortcore_cluster.resources import live_nodes

# Scanning this much costs the driver no more than asking a node to.
_LOCAL_BYTES = 2**18
_FILES_A_CALL = 64
# Enough to hide a store's delays.
_LOCAL_THREADS = 8


def _call_each(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    return [function(*arguments) for arguments in calls]


class Scanner:
    """A `Mapper`, for functions whose first argument is a `FoundFile`."""

    def __init__(self, connect: Callable[[], object]) -> None:
        self._connect = connect

    def __call__(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        results: dict[int, Any] = {}
        if sum(file.stamp.size for file, *_ in calls) > _LOCAL_BYTES:
            self._connect()
            results = _on_nodes(function, calls)
        left = [at for at in range(len(calls)) if at not in results]
        with ThreadPoolExecutor(_LOCAL_THREADS, "ortcore-scan") as pool:
            is_remote = any(not file.location.is_local for file, *_ in calls)
            found = (pool.map if is_remote else map)(lambda at: function(*calls[at]), left)
            results.update(zip(left, found))
        return [results[at] for at in range(len(calls))]


def _on_nodes(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> dict[int, Any]:
    """The results that the nodes could give. A node that fails once is not asked again."""
    task = ray.remote(num_cpus=0, max_retries=0)(_call_each)
    # A node's id, once for each call that it can take.
    free = deque(node.id for node in live_nodes() for _ in range(math.ceil(node.total.cpus)))
    size = max(1, min(_FILES_A_CALL, len(calls) // (4 * max(len(free), 1))))
    waiting = deque(range(at, min(at + size, len(calls))) for at in range(0, len(calls), size))
    running: dict[Ref, tuple[str, range]] = {}
    results: dict[int, Any] = {}
    failed: set[str] = set()
    try:
        while running or (waiting and free):
            while waiting and free:
                node, numbers = free.popleft(), waiting.popleft()
                remote = task.options(scheduling_strategy=on_node(node)).remote
                running[remote(function, calls[numbers.start : numbers.stop])] = node, numbers
            (ref,), _ = ray.wait(list(running))
            (node, numbers), answer = running.pop(ref), fetch(ref, None)
            if isinstance(answer, BadFile):
                raise answer
            if isinstance(answer, BaseException):
                failed.add(node)
                waiting.append(numbers)
            else:
                results.update(zip(numbers, answer))
            free = deque(other for other in (*free, node) if other not in failed)
    finally:
        for ref in running:
            ray.cancel(ref, force=True)
    return results
