"""A partition that is built when a call shows the ranks or shapes that its provider needs."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ortcore.contract.executable import RunContext
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import PartitionEntry
from ortcore.contract.provider import Needs, Shapes
from ortcore.contract.types import Array, Value
from ortcore.runtime.stage import Entry, Stage

# A larger input is data, even if some shape depends on it.
MAX_SHAPE_ENTRIES = 64


class TensorInput(NamedTuple):
    """An input of the partition, and what the graph knows of it."""

    position: int
    name: str
    shape: tuple[int | None, ...] | None
    # The shape of some value depends on its elements.
    decides_shapes: bool


@dataclass
class _Variant:
    stage: Stage
    callers: int = 0
    evicted: bool = False


class DeferredStage(Stage):
    """`build` makes a variant for a call's shapes and values. The last `limit` used are kept."""

    def __init__(
        self,
        inputs: Sequence[TensorInput],
        needs: Needs,
        limit: int,
        entry: PartitionEntry,
        transfers: Transfers,
        build: Callable[[Shapes, dict[str, Array]], Stage],
    ) -> None:
        self.entry = entry
        self.needs = needs
        self._inputs = inputs
        self._exact = needs is Needs.SHAPES
        self._limit = max(limit, 1)
        self._transfers = transfers
        self._build = build
        self._variants: OrderedDict[Hashable, _Variant] = OrderedDict()
        self._lock = threading.Lock()
        # Apart from `_lock`, so that calls to built variants go on during a compilation.
        self._building = threading.Lock()

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        shapes, values = self._revealed(inputs)
        key = (*shapes.values(), *(array.tobytes() for array in values.values()))
        variant = self._enter(key)
        if variant is None:
            with self._building:
                variant = self._enter(key) or self._add(key, self._build(shapes, values))
        try:
            return variant.stage(inputs, run)
        finally:
            with self._lock:
                variant.callers -= 1
                is_last = variant.evicted and not variant.callers
            if is_last:
                variant.stage.close()

    def _revealed(self, inputs: Sequence[Value]) -> tuple[Shapes, dict[str, Array]]:
        shapes: dict[str, tuple[int | None, ...]] = {}
        values: dict[str, Array] = {}
        for position, name, known, deciding in self._inputs:
            shape = tuple(inputs[position].shape)
            small = deciding and len(shape) <= 1 and sum(shape) <= MAX_SHAPE_ENTRIES
            shapes[name] = shape if self._exact or small else known or (None,) * len(shape)
            if small and self._exact:
                values[name] = np.array(self._transfers.move(inputs[position], HOST))
        return shapes, values

    def _enter(self, key: Hashable) -> _Variant | None:
        with self._lock:
            variant = self._variants.get(key)
            if variant is not None:
                self._variants.move_to_end(key)
                variant.callers += 1
            return variant

    def _add(self, key: Hashable, stage: Stage) -> _Variant:
        idle = None
        with self._lock:
            variant = self._variants[key] = _Variant(stage, callers=1)
            if len(self._variants) > self._limit:
                _, oldest = self._variants.popitem(last=False)
                oldest.evicted = True
                idle = None if oldest.callers else oldest.stage
        if idle is not None:
            idle.close()
        return variant

    def children(self) -> list[Stage]:
        with self._lock:
            return [variant.stage for variant in self._variants.values()]

    def weight_bytes(self) -> Counter[str]:
        return super().weight_bytes() or Counter({str(HOST): self.entry.weight_bytes})

    def entries(self) -> Iterator[Entry]:
        what = "shapes" if self._exact else "ranks"
        variants = self.children()
        if not variants:
            yield replace(self.entry, notes=[f"compiled at the first call, for its {what}"])
        for entry in variants[-1].entries() if variants else ():
            if isinstance(entry, PartitionEntry) and entry.provider == self.entry.provider:
                note = f"compiled for the last call's {what}; variants kept: {len(variants)}"
                entry = replace(entry, notes=[*entry.notes, note])
            yield entry
