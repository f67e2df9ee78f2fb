"""Graphs whose structure is decided by a few small inputs, or by the inputs' shapes.

OpenVINO must know a reduction's axes to compile it, and is slow at If. So a partition with such
nodes is compiled once for each set of axes and branches that its calls take,
with those inlined.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    Context,
    Declined,
    add_constant,
    bodies,
    constant,
    describe,
    dims,
    extract,
    shape_operands,
    static_shape,
)
from ortcore_openvino.table import INDEX_ARITHMETIC

_MAX_ENTRIES = 64
# The core folds these once their operands are constant.
_FOLDABLE = INDEX_ARITHMETIC | {
    *("CastLike", "Xor", "Range", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
    *("Identity", "Concat", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"),
}
_SHAPED_BY_DATA = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop", "Scan"})


@dataclass
class Dependencies:
    """The graph inputs whose values decide some values, and whether input shapes do too."""

    inputs: set[ir.Value] = field(default_factory=set)
    shapes: bool = False


def dependencies_of(values: Iterable[ir.Value], graph: ir.Graph) -> Dependencies | None:
    """None if the values depend on more than the graph's small inputs and its inputs' shapes."""
    found = Dependencies()
    pending = [(value, False) for value in values]
    seen = set(pending)
    while pending:
        value, shape_only = pending.pop()
        if value.const_value is not None:
            # A body reads its constants from outside, and its inputs change at every step.
            if value.graph is not graph:
                return None
        elif shape_only and static_shape(value) is not None:
            continue
        elif (node := value.producer()) is None:
            if value.graph is not graph or not (shape_only or _is_small(value)):
                return None
            found.shapes |= shape_only
            found.inputs.update(() if shape_only else [value])
        elif (sources := _sources(node, value, shape_only)) is None:
            return None
        else:
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
    return found


def _is_small(value: ir.Value) -> bool:
    sizes = dims(value) or ()
    return len(sizes) <= 1 and sum(filter(None, sizes)) <= _MAX_ENTRIES


def _sources(
    node: ir.Node, value: ir.Value, shape_only: bool
) -> list[tuple[ir.Value, bool]] | None:
    operands = [(at, operand) for at, operand in enumerate(node.inputs) if operand is not None]
    if node.op_type == "If":
        results = [body.outputs[value.index() or 0] for body in bodies(node).values()]
        return [(operands[0][1], False), *((result, shape_only) for result in results)]
    if node.op_type in ("Shape", "Size"):
        return [(operands[0][1], True)]
    if node.op_type in _SHAPED_BY_DATA or not (shape_only or node.op_type in _FOLDABLE):
        return None
    by_value = shape_operands(node)
    return [(operand, shape_only and at not in by_value) for at, operand in operands]


@dataclass(frozen=True)
class BranchSpecialized:
    """A graph with no If left. Its last outputs are conditions, which must equal `assumed`."""

    graph: ir.Graph
    branches: tuple[bool, ...] = ()
    assumed: tuple[bool, ...] = ()


def specialize_branches(
    graph: ir.Graph,
    pinned: Mapping[str, Array],
    values: Mapping[str, Array],
    shapes: Mapping[str, tuple[int, ...]],
    context: Context,
) -> BranchSpecialized:
    """Inline the branches that one call takes. The result suits any call that meets `assumed`.

    Args:
        pinned: the inputs that become constants.
        values: those, and the inputs that only decide branches.
    """
    graph = context.simplify(graph, {}, pinned)
    branches: list[bool] = []
    assumed: list[bool] = []
    while forks := [node for node in graph if node.op_type == "If"]:
        conditions = [condition for node in forks if (condition := node.inputs[0]) is not None]
        probe = extract(list(graph), list(dict.fromkeys(conditions)), graph.inputs)
        answers = {v.name: constant(v) for v in context.simplify(probe, shapes, values).outputs}
        for node, condition in zip(forks, conditions):
            answer = values.get(str(condition.name), answers.get(condition.name))
            if answer is None or answer.size != 1:
                raise Declined(f"the branch of {describe(node)} is not known before the run")
            branches.append(bool(answer.item()))
            found = dependencies_of([condition], graph)
            if found is None or found.shapes:
                graph.outputs.append(condition)
                assumed.append(branches[-1])
            node.replace_input_with(0, add_constant(graph, np.array(branches[-1])))
        graph = context.simplify(graph)
    return BranchSpecialized(graph, tuple(branches), tuple(assumed))
