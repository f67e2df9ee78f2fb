"""A partition that is built when a call shows the ranks or shapes that its provider needs."""

import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortcore.contract.memory import HOST, Transfers, Value
from ortcore.contract.provider import Needs, RunContext
from ortcore.graph.limits import COMPILE_AT_LOAD_ELEMENTS
from ortcore.graph.nodes import Array, dims, reads, shape_operands, static_shape, tensor_dtype, walk
from ortcore.graph.simplify import Shapes
from ortcore.graph.types import Dims
from ortcore.runtime.report import PartitionEntry
from ortcore.runtime.stage import Entry, Stage

# A larger input is data, even if some shape depends on it.
_MAX_SHAPE_ENTRIES = 64


def shape_deciding_inputs(graph: ir.Graph) -> set[ir.Value]:
    """The inputs on whose values the shape of some value depends."""
    deciding: set[ir.Value] = set()
    for node in reversed(list(walk(graph))):
        deciding.update(v for i in shape_operands(node) if (v := node.inputs[i]) is not None)
        if node.op_type not in ("Shape", "Size") and not deciding.isdisjoint(node.outputs):
            deciding.update(reads(node))
    return {value for value in graph.inputs if value in deciding and _may_be_small(value)}


def _may_be_small(value: ir.Value) -> bool:
    sizes = dims(value)
    is_number = tensor_dtype(value) not in (None, ir.DataType.STRING)
    return (
        is_number and len(sizes or ()) <= 1 and sum(filter(None, sizes or ())) <= _MAX_SHAPE_ENTRIES
    )


def must_wait(graph: ir.Graph, needs: Needs) -> bool:
    """Whether the graph says too little of its inputs for a provider with these needs."""
    if needs is Needs.NOTHING:
        return False
    tensors = [value for value in graph.inputs if tensor_dtype(value) is not None]
    if any((dims if needs is Needs.RANKS else static_shape)(value) is None for value in tensors):
        return True
    return any(
        needs is Needs.SHAPES or static_shape(v) is None for v in shape_deciding_inputs(graph)
    )


def has_huge_tensor(graph: ir.Graph) -> bool:
    """Whether compiling would take memory out of all proportion to the model's file."""
    values = (*graph.inputs, *(value for node in walk(graph) for value in node.outputs))
    return any(math.prod(static_shape(v) or ()) > COMPILE_AT_LOAD_ELEMENTS for v in values)


@dataclass
class _Variant:
    stage: Stage
    callers: int = 0
    evicted: bool = False


class DeferredStage(Stage):
    """Keeps the `limit` variants that were used last."""

    def __init__(
        self,
        graph: ir.Graph,
        needs: Needs,
        limit: int,
        entry: PartitionEntry,
        transfers: Transfers,
        build: Callable[[Shapes, dict[str, Array]], Stage],
    ) -> None:
        deciding = shape_deciding_inputs(graph)
        self.entry = entry
        self.needs = needs
        self._inputs = [
            (position, str(value.name), dims(value), value in deciding)
            for position, value in enumerate(graph.inputs)
            if tensor_dtype(value) is not None
        ]
        self._exact = needs is Needs.SHAPES
        self._limit = max(limit, 1)
        self._transfers = transfers
        self._build = build
        self._variants: OrderedDict[Hashable, _Variant] = OrderedDict()
        self._lock = threading.Lock()
        # Apart from `_lock`, so that calls to built variants go on during a compilation.
        self._building = threading.Lock()

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        shapes, values = self._facts(inputs)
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

    def _facts(self, inputs: Sequence[Value]) -> tuple[dict[str, Dims], dict[str, Array]]:
        shapes: dict[str, Dims] = {}
        values: dict[str, Array] = {}
        for position, name, known, deciding in self._inputs:
            shape = tuple(inputs[position].shape)
            small = deciding and len(shape) <= 1 and sum(shape) <= _MAX_SHAPE_ENTRIES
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
