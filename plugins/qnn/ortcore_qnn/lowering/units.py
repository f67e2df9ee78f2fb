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


def _gelu(curve: ir.Node) -> Unit | None:
    """0.5 * x * (1 + curve), with the factors in any order. The curve is an Erf or a Tanh."""
    found = _erf_argument(curve) or _tanh_argument(curve)
    plus_one = _next(curve, "Add") if found else None
    product = _next(plus_one, "Mul")
    if found is None or plus_one is None or product is None:
        return None
    if not _equals(_other(plus_one, curve.outputs[0]), 1):
        return None
    x, nodes = found[0], [*found[1], curve, plus_one]
    factor = _other(product, plus_one.outputs[0])
    half = _source(factor, "Mul")
    if half is not None and _equals(_other(half, x), 0.5):
        return Unit([*nodes, half, product], [x], gelu)
    if (last := _next(product, "Mul")) is not None:
        rest = _other(last, product.outputs[0])
        if (factor is x and _equals(rest, 0.5)) or (rest is x and _equals(factor, 0.5)):
            return Unit([*nodes, product, last], [x], gelu)
    return None


def _source(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node of this type that computes `value` for one reader alone."""
    return _is(value.producer(), op_type) if value is not None and sole_reader(value) else None


def _scaled(value: ir.Value | None, factor: float) -> tuple[ir.Value, ir.Node] | None:
    """What `value` is `factor` times, and the node that makes it so."""
    if (node := _source(value, "Div")) and node.inputs[0] and _equals(node.inputs[1], 1 / factor):
        return node.inputs[0], node
    if node := _source(value, "Mul"):
        return next(
            ((x, node) for x in node.inputs if x and _equals(_other(node, x), factor)), None
        )
    return None


def _erf_argument(erf: ir.Node) -> tuple[ir.Value, list[ir.Node]] | None:
    """The x of erf(x / sqrt(2)), and the nodes between."""
    found = _scaled(erf.inputs[0], math.sqrt(0.5)) if _is(erf, "Erf") else None
    return None if found is None else (found[0], [found[1]])


def _tanh_argument(tanh: ir.Node) -> tuple[ir.Value, list[ir.Node]] | None:
    """The x of tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)), whose cube overflows alone."""
    outer = _scaled(tanh.inputs[0], math.sqrt(2 / math.pi)) if _is(tanh, "Tanh") else None
    if outer is None or (total := _source(outer[0], "Add")) is None:
        return None
    for x in filter(None, total.inputs):
        inner = _scaled(_other(total, x), 0.044715)
        cube = _source(inner[0], "Pow") if inner else None
        if inner and cube and cube.inputs[0] is x and _scalar(cube.inputs[1]) == 3:
            return x, [cube, inner[1], total, outer[1]]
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
