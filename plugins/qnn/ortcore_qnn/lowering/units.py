"""What is lowered as one: a node, or a pattern that the NPU has only whole."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import attributes, constant, dims, input_at
from ortcore_qnn.builders.activations import gelu
from ortcore_qnn.builders.normalization import layer_normalization
from ortcore_qnn.lowering.quantization import sole_reader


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
        if unit and free.issuperset(unit.nodes):
            free.difference_update(unit.nodes)
            patterns[unit.nodes[-1]] = unit
    for node in nodes:
        if node in free or node in patterns:
            yield patterns.get(node) or Unit([node], node.inputs)


def _is(node: ir.Node | None, op_type: str) -> ir.Node | None:
    return node if node is not None and not node.domain and node.op_type == op_type else None


def _next(node: ir.Node | None, op_type: str) -> ir.Node | None:
    return None if node is None else _is(sole_reader(node.outputs[0]), op_type)


def _other(node: ir.Node, known: ir.Value | None) -> ir.Value | None:
    """The operand of a commutative node that is not `known`."""
    first, second = node.inputs
    return second if first is known else first if second is known else None


def _scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return None if array is None or array.size != 1 or array.ndim > 1 else float(array.item())


def _equals(value: ir.Value | None, expected: float) -> bool:
    return math.isclose(_scalar(value) or math.nan, expected, rel_tol=1e-3)


def _gelu(erf: ir.Node) -> Unit | None:
    """0.5 * x * (1 + erf(x / sqrt(2))), with the factors in any order."""
    if not _is(erf, "Erf") or erf.inputs[0] is None:
        return None
    scaling, plus_one = erf.inputs[0].producer(), _next(erf, "Add")
    x = _divided_by_root_two(scaling) if _next(scaling, "Erf") else None
    product = _next(plus_one, "Mul")
    if x is None or scaling is None or plus_one is None or product is None:
        return None
    if not _equals(_other(plus_one, erf.outputs[0]), 1):
        return None
    nodes, factor = [scaling, erf, plus_one], _other(product, plus_one.outputs[0])
    half = _is(factor and factor.producer(), "Mul")
    if half is not None and _next(half, "Mul") is product and _equals(_other(half, x), 0.5):
        return Unit([*nodes, half, product], [x], gelu)
    if (last := _next(product, "Mul")) is not None:
        rest = _other(last, product.outputs[0])
        if (factor is x and _equals(rest, 0.5)) or (rest is x and _equals(factor, 0.5)):
            return Unit([*nodes, product, last], [x], gelu)
    return None


def _divided_by_root_two(node: ir.Node | None) -> ir.Value | None:
    if node is not None and _is(node, "Div") and _equals(node.inputs[1], math.sqrt(2)):
        return node.inputs[0]
    if node is not None and _is(node, "Mul"):
        return next((x for x in node.inputs if _equals(_other(node, x), math.sqrt(0.5))), None)
    return None


def _layer_normalization(mean: ir.Node) -> Unit | None:
    """(x - mean) / sqrt(variance + epsilon) and any scale and bias. Alone, squares overflow."""
    centred = _next(mean, "Sub") if _is_mean_of_last_axis(mean) else None
    x = input_at(mean, 0)
    if centred is None or tuple(centred.inputs) != (x, mean.outputs[0]):
        return None
    deviation = centred.outputs[0]
    square = next((node for node in deviation.consumers() if _squares(node, deviation)), None)
    variance = _next(square, "ReduceMean")
    padded = _next(variance, "Add")
    root = _next(padded, "Sqrt")
    quotient = _next(root, "Div")
    if square is None or variance is None or padded is None or root is None or quotient is None:
        return None
    epsilon = _scalar(_other(padded, variance.outputs[0]))
    if (
        epsilon is None
        or not _is_mean_of_last_axis(variance)
        or quotient.inputs[0] is not deviation
    ):
        return None
    if not _read_only_by(deviation, {square, quotient}):
        return None
    nodes, inputs = [mean, centred, square, variance, padded, root, quotient], [x]
    for op_type in ("Mul", "Add"):
        node = _next(nodes[-1], op_type)
        vector = None if node is None else _other(node, nodes[-1].outputs[0])
        if node is None or not _is_vector_for(vector, x):
            break
        nodes.append(node)
        inputs.append(vector)
    return Unit(nodes, inputs, functools.partial(layer_normalization, axis=-1, epsilon=epsilon))


def _is_mean_of_last_axis(node: ir.Node) -> bool:
    if not _is(node, "ReduceMean"):
        return False
    given, rank = attributes(node), len(dims(node.inputs[0]) or ())
    axes = np.ravel(given.get("axes", constant(input_at(node, 1)))).tolist()  # type: ignore[arg-type]
    return bool(given["keepdims"]) and axes in ([-1], [rank - 1])


def _squares(node: ir.Node, x: ir.Value) -> bool:
    if _is(node, "Pow"):
        return node.inputs[0] is x and _scalar(node.inputs[1]) == 2
    return _is(node, "Mul") is not None and tuple(node.inputs) == (x, x)


def _read_only_by(value: ir.Value, readers: Collection[ir.Node]) -> bool:
    return not value.is_graph_output() and all(node in readers for node in value.consumers())


def _is_vector_for(value: ir.Value | None, x: ir.Value | None) -> bool:
    array, width = constant(value), (dims(x) or (None,))[-1]
    return array is not None and array.ndim == 1 and width in (None, array.size)
