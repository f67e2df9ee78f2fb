"""Units of lowering: a single node, or a pattern that becomes one QNN operator."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortcore.plugin import (
    constant,
    dims,
    is_closed,
    match_gelu,
    match_normalization,
    other_operand,
    read_only_by,
)
from ortcore_qnn.builders.activations import gelu
from ortcore_qnn.builders.normalization import layer_normalization

# Float16 does not show a finer difference in GELU's coefficients.
_GELU_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Unit:
    """`nodes` are in order. Nothing else reads a result of theirs but the last one's."""

    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value | None]
    # The builder of a pattern. A single node's is in the registry.
    fused: Callable[..., Any] | None = None

    @property
    def outputs(self) -> Sequence[ir.Value]:
        return self.nodes[-1].outputs


def find_units(nodes: Sequence[ir.Node]) -> Iterator[Unit]:
    """Cover sorted `nodes` with units, each after those that it reads."""
    free = set(nodes)
    patterns: dict[ir.Node, Unit] = {}
    for node in nodes:
        unit = _gelu(node) or _layer_normalization(node)
        if unit and free.issuperset(unit.nodes) and is_closed(unit.nodes):
            free.difference_update(unit.nodes)
            patterns[unit.nodes[-1]] = unit
    for node in nodes:
        if node in free or node in patterns:
            yield patterns.get(node) or Unit([node], node.inputs)


def _gelu(curve: ir.Node) -> Unit | None:
    found = match_gelu(curve, tolerance=_GELU_TOLERANCE)
    return None if found is None else Unit(found.nodes, [found.x], gelu)


def _layer_normalization(quotient: ir.Node) -> Unit | None:
    """Over the last axis, with any scale and bias. Alone, the squares overflow."""
    found = match_normalization(quotient)
    if found is None or found.axes != (-1,):
        return None
    nodes = list(found.nodes)
    inputs: list[ir.Value | None] = [found.x]
    for op_type in ("Mul", "Add"):
        result = nodes[-1].outputs[0]
        node = read_only_by(result, op_type)
        if node is None or not _is_vector_for(vector := other_operand(node, result), found.x):
            break
        nodes.append(node)
        inputs.append(vector)
    builder = functools.partial(layer_normalization, axis=-1, epsilon=found.epsilon)
    return Unit(nodes, inputs, builder)


def _is_vector_for(value: ir.Value | None, x: ir.Value | None) -> bool:
    array, width = constant(value), (dims(x) or (None,))[-1]
    return array is not None and array.ndim == 1 and width in (None, array.size)
