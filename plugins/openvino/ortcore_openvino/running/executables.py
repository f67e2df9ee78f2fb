"""A compiled partition, plain or steered by its inputs."""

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
from ortcore_openvino.branches import Steered, deciders, steer
from ortcore_openvino.device import Target
from ortcore_openvino.running.background import Budget
from ortcore_openvino.running.caller import Alarm
from ortcore_openvino.running.compiler import Compiler
from ortcore_openvino.running.saved import SavedExecutable
from ortcore_openvino.running.store import Store
from ortcore_openvino.running.variants import Variants
from ortcore_openvino.table import constant_operands

# Past this many ways of steering a partition, compiling another costs more than it saves.
_MAX_FORMS = 16
_MAX_ROUTES = 1024
_MAX_PINNED_ENTRIES = 64


def compile_partition(
    graph: ir.Graph, target: Target, budget: Budget, store: Store | None, context: Context
) -> Executable:
    def variants_of(steered: Steered) -> Variants:
        return Variants(Compiler(steered, target, context, store), budget)

    def build(piece: ir.Graph) -> Executable:
        if any(map(_waits_for_a_call, piece)):
            return SteeredExecutable(piece, variants_of, context)
        return variants_of(Steered(piece))

    return load_or_build(graph, functools.partial(SavedExecutable, target, context), build)


def _waits_for_a_call(node: ir.Node) -> bool:
    return node.op_type == "If" or any(v.const_value is None for v in constant_operands(node))


class SteeredExecutable(Executable):
    """Compiles at the first call that steers the graph in each way. See `steering`."""

    def __init__(
        self, graph: ir.Graph, build: Callable[[Steered], Variants], context: Context
    ) -> None:
        nodes = list(walk(graph))
        pinned = deciders([value for node in nodes for value in constant_operands(node)], graph)
        forks = deciders([v for n in nodes if n.op_type == "If" for v in n.inputs if v], graph)
        if pinned is None or forks is None:
            raise CompileError("its structure depends on the data")
        self._graph, self._build, self._context = graph, build, context
        self._names = [str(value.name) for value in graph.inputs]
        self._pinned = [at for at, value in enumerate(graph.inputs) if value in pinned.inputs]
        deciding = pinned.inputs | forks.inputs
        self._deciding = [at for at, value in enumerate(graph.inputs) if value in deciding]
        self._by_shapes = forks.shapes
        self._forms: dict[Hashable, Variants] = {}
        # By deciding inputs and shapes. With None for the shapes, the form that was found last.
        self._routes: dict[Hashable, Variants] = {}
        self._lock = threading.Lock()

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return [
            f"compiled at the first call for each set of branches and axes: {len(self._forms)} now",
            *dict.fromkeys(note for form in list(self._forms.values()) for note in form.notes),
        ]

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> Sequence[Array]:
        key = tuple([inputs[position].tobytes() for position in self._deciding])
        shapes = tuple([array.shape for array in inputs]) if self._by_shapes else ()
        if (known := self._routes.get((key, shapes))) is not None:
            return known(inputs, run)
        if (likely := self._routes.get((key, None))) is None:
            return self._route(key, shapes, inputs)(inputs, run)
        # Trying the branches of the last call is quicker than working them out for new shapes.
        try:
            return likely(inputs, run)
        except Alarm:
            if (right := self._route(key, shapes, inputs)) is likely:
                raise
        return right(inputs, run)

    def _route(self, key: Hashable, shapes: Hashable, inputs: Sequence[Array]) -> Variants:
        with self._lock:
            found = self._routes.get((key, shapes)) or self._form(inputs)
            if len(self._routes) > _MAX_ROUTES:
                self._routes.clear()
            self._routes[key, None] = self._routes[key, shapes] = found
            return found

    def _form(self, inputs: Sequence[Array]) -> Variants:
        if any(inputs[position].size > _MAX_PINNED_ENTRIES for position in self._deciding):
            raise Declined("an input that decides the graph's structure is too long")
        values = {self._names[at]: inputs[at].copy() for at in self._deciding}
        pinned = {self._names[at]: values[self._names[at]] for at in self._pinned}
        shapes = {name: array.shape for name, array in zip(self._names, inputs)}
        steered = steer(self._graph, pinned, values, shapes, self._context)
        key = steered.branches, *(array.tobytes() for array in pinned.values())
        if key not in self._forms:
            if len(self._forms) >= _MAX_FORMS:
                raise Declined(f"its inputs have steered it in more than {_MAX_FORMS} ways")
            try:
                self._forms[key] = self._build(steered)
            except CompileError as error:
                raise Declined(str(error)) from None
        return self._forms[key]

    def settle(self) -> None:
        for variants in list(self._forms.values()):
            variants.settle()

    def close(self) -> None:
        self._routes.clear()
        while self._forms:
            self._forms.popitem()[1].close()
