"""Following the memory behind tensors, from the span that makes it to the moment it is freed."""

import contextlib
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore.contract.memory import Transfers
from ortcore.contract.types import Value


@dataclass(slots=True)
class Buffer:
    """Times are `time.perf_counter_ns()`. `died` is None while the memory is in use."""

    name: str
    device: str
    size: int
    born: int
    died: int | None = None
    # Kept so that the callback fires.
    watcher: Any = None

    def _die(self, _: object) -> None:
        self.died = time.perf_counter_ns()


def tensors(value: Value) -> Iterator[Value]:
    if isinstance(value, list):
        yield from (item for item in value if hasattr(item, "shape"))
    elif hasattr(value, "shape"):
        yield value


def owner(tensor: Value) -> Value:
    """The array that holds a view's memory."""
    while (base := getattr(tensor, "base", None)) is not None:
        base = base if hasattr(base, "shape") else getattr(base, "base", None)
        if not hasattr(base, "dtype"):
            break
        tensor = base
    return tensor


def size_in_bytes(tensor: Value) -> int:
    if type(tensor) is np.ndarray:
        return tensor.nbytes
    return int(np.prod(tensor.shape)) * np.dtype(tensor.dtype).itemsize


def total_bytes(value: Value) -> int:
    """Of a tensor, or of all the tensors in a sequence."""
    return sum(map(size_in_bytes, tensors(value)))


class Buffers:
    """The activations of one run. The caller's inputs and the weights are not among them."""

    def __init__(self, transfers: Transfers, foreign: Iterable[Value]) -> None:
        self.all: list[Buffer] = []
        self._transfers = transfers
        self._foreign = {id(root): root for value in foreign for root in map(owner, tensors(value))}
        self._by_id: dict[int, Buffer] = {}

    def note(self, name: str, tensor: Value, when: int) -> Buffer | None:
        """The buffer behind `tensor`, which is new unless the tensor is a view."""
        root = owner(tensor)
        if id(root) in self._foreign:
            return None
        buffer = self._by_id.get(id(root))
        if buffer is None or buffer.died is not None:
            device = str(self._transfers.locate(root))
            buffer = self._by_id[id(root)] = Buffer(name, device, size_in_bytes(root), when)
            self.all.append(buffer)
            with contextlib.suppress(TypeError):  # Then it counts as alive until the run ends.
                buffer.watcher = weakref.ref(root, buffer._die)
        return buffer

    def levels(self, end: int) -> Iterator[tuple[int, str, int]]:
        """Each change, as its time, the device, and the bytes alive there afterwards."""
        changes = [(b.born, b.size, b.device) for b in self.all]
        changes += [(min(b.died or end, end), -b.size, b.device) for b in self.all]
        alive: dict[str, int] = {}
        for when, change, device in sorted(changes, key=lambda item: (item[0], -item[1])):
            alive[device] = alive.get(device, 0) + change
            yield when, device, alive[device]
