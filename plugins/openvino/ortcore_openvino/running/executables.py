"""Choosing a partition's executable, and the one that compiles for each set of branches."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from ortcore.plugin import (
    Array,
    CompileError,
    Context,
    Declined,
    Executable,
    RunContext,
    load_or_build,
    walk,
)
from ortcore_openvino.branches import BranchSpecialized, dependencies_of, specialize_branches
from ortcore_openvino.device import Target
from ortcore_openvino.running.background import Budget
from ortcore_openvino.running.caller import Alarm
from ortcore_openvino.running.compiler import Compiler
from ortcore_openvino.running.saved import SavedExecutable
from ortcore_openvino.running.store import Store
from ortcore_openvino.running.variants import Variants
from ortcore_openvino.table import constant_operands

# Past this many sets of branches and axes, compiling another costs more than it saves.
_MAX_BRANCH_SETS = 16
_MAX_REMEMBERED_CALLS = 1024
_MAX_PINNED_ENTRIES = 64


def compile_partition(
    graph: ir.Graph, target: Target, budget: Budget, store: Store | None, context: Context
) -> Executable:
    def variants_of(specialized: BranchSpecialized) -> Variants:
        return Variants(Compiler(specialized, target, context, store), budget)

    def build(piece: ir.Graph) -> Executable:
        if any(map(_waits_for_a_call, piece)):
            return BranchingExecutable(piece, variants_of, context)
        return variants_of(BranchSpecialized(piece))

    return load_or_build(graph, functools.partial(SavedExecutable, target, context), build)


def _waits_for_a_call(node: ir.Node) -> bool:
    return node.op_type == "If" or any(v.const_value is None for v in constant_operands(node))


class BranchingExecutable(Executable):
    """Compiles at the first call for each set of branches and axes. See `branches`."""

    def __init__(
        self, graph: ir.Graph, build: Callable[[BranchSpecialized], Variants], context: Context
    ) -> None:
        axes = [value for node in walk(graph) for value in constant_operands(node)]
        conditions = [v for node in walk(graph) if node.op_type == "If" for v in node.inputs if v]
        pinned, forks = dependencies_of(axes, graph), dependencies_of(conditions, graph)
        if pinned is None or forks is None:
            raise CompileError("its structure depends on the data")
        self._graph, self._build, self._context = graph, build, context
        self._names = [str(value.name) for value in graph.inputs]
        self._pinned = [at for at, value in enumerate(graph.inputs) if value in pinned.inputs]
        deciding = pinned.inputs | forks.inputs
        self._deciding = [at for at, value in enumerate(graph.inputs) if value in deciding]
        self._by_shapes = forks.shapes
        # By the branches taken and the values of the pinned inputs.
        self._by_branches: dict[Hashable, Variants] = {}
        # The same, by a call's deciding inputs and shapes. None for the shapes gives the latest.
        self._by_call: dict[Hashable, Variants] = {}
        self._lock = threading.Lock()

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        compiled = list(self._by_branches.values())
        return [
            f"compiled at the first call for each set of branches and axes: {len(compiled)} now",
            *dict.fromkeys(note for variants in compiled for note in variants.notes),
        ]

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> Sequence[Array]:
        key = tuple([inputs[position].tobytes() for position in self._deciding])
        shapes = tuple([array.shape for array in inputs]) if self._by_shapes else ()
        if (known := self._by_call.get((key, shapes))) is not None:
            return known(inputs, run)
        if (likely := self._by_call.get((key, None))) is None:
            return self._look_up(key, shapes, inputs)(inputs, run)
        # Trying the branches of the last call is quicker than working them out for new shapes.
        try:
            return likely(inputs, run)
        except Alarm:
            if (right := self._look_up(key, shapes, inputs)) is likely:
                raise
        return right(inputs, run)

    def _look_up(self, key: Hashable, shapes: Hashable, inputs: Sequence[Array]) -> Variants:
        with self._lock:
            found = self._by_call.get((key, shapes)) or self._variants_for(inputs)
            if len(self._by_call) > _MAX_REMEMBERED_CALLS:
                self._by_call.clear()
            self._by_call[key, None] = self._by_call[key, shapes] = found
            return found

    def _variants_for(self, inputs: Sequence[Array]) -> Variants:
        if any(inputs[position].size > _MAX_PINNED_ENTRIES for position in self._deciding):
            raise Declined("an input that decides the graph's structure is too long")
        values = {self._names[at]: inputs[at].copy() for at in self._deciding}
        pinned = {self._names[at]: values[self._names[at]] for at in self._pinned}
        shapes = {name: array.shape for name, array in zip(self._names, inputs)}
        specialized = specialize_branches(self._graph, pinned, values, shapes, self._context)
        key = specialized.branches, *(array.tobytes() for array in pinned.values())
        if key not in self._by_branches:
            if len(self._by_branches) >= _MAX_BRANCH_SETS:
                raise Declined(f"its calls branch in more than {_MAX_BRANCH_SETS} ways")
            try:
                self._by_branches[key] = self._build(specialized)
            except CompileError as error:
                raise Declined(str(error)) from None
        return self._by_branches[key]

    def settle(self) -> None:
        for variants in list(self._by_branches.values()):
            variants.settle()

    def close(self) -> None:
        self._by_call.clear()
        while self._by_branches:
            self._by_branches.popitem()[1].close()
