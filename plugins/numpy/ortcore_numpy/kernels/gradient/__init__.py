"""Gradient: runs the body that the loader gives the node, and differentiates it backwards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Refusal, attributes, bodies, constant, describe, node_error
from ortcore_numpy.kernels.gradient.rules import RULES, Call
from ortcore_numpy.kernels.gradient.variables import Variable, gradients, independent
from ortcore_numpy.table import TRAINING, kernels, register

Traced = Callable[..., Sequence[Variable]]


def _is_gradient(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (TRAINING, "Gradient")


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _obstacle(node: ir.Node) -> str | None:
    """Why the node's body cannot be differentiated."""
    body = bodies(node)["body"]
    known, varying = set(body.inputs), set(body.inputs[: len(attributes(node)["xs"])])
    if not all(map(_is_float, varying)):
        return "xs must be floating-point tensors"
    for inner in body:
        for value in inner.inputs:
            if value is not None and value not in known and value.const_value is None:
                return f"y depends on {value.name!r}, which is in neither xs nor zs"
        if isinstance(found := kernels.find(inner), Refusal):
            return f"y depends on {describe(inner)}: {found.detail}"
        if varying.intersection(inner.inputs) and any(map(_is_float, inner.outputs)):
            if not _is_gradient(inner) and (inner.domain or inner.op_type not in RULES):
                return f"no derivative is known for {describe(inner)}"
            varying.update(filter(_is_float, inner.outputs))
        known.update(inner.outputs)
    return None


def _traced(node: ir.Node) -> Traced:
    """The node as a function of variables."""
    if _is_gradient(node):
        return _traced_gradient(node)
    found = kernels.find(node)
    assert not isinstance(found, Refusal)
    bound, given = found.bind(node), attributes(node)
    rule = None if node.domain else RULES.get(node.op_type)

    def kernel(*inputs: Any) -> list[Array]:
        results = bound(*inputs)
        return list(map(np.asarray, results if isinstance(results, tuple) else [results]))

    def traced(*inputs: Variable | None) -> list[Variable]:
        arrays = [None if x is None else x.value for x in inputs]
        results = kernel(*arrays)
        outputs = list(map(Variable, results))
        if rule and any(x and x.varies for x in inputs) and outputs[0].value.dtype.kind == "f":
            derived = rule(Call(arrays, given, node.version or 0, kernel, results), *inputs)
            for i, y in enumerate([derived] if isinstance(derived, Variable) else derived):
                outputs[i] = y.reshape(*results[i].shape)
        return outputs

    return traced


def _traced_gradient(node: ir.Node) -> Traced:
    body, count = bodies(node)["body"], len(attributes(node)["xs"])
    steps = [(inner, _traced(inner)) for inner in body]
    constants = {
        value: Variable(array)
        for inner in body
        for value in inner.inputs
        if (array := constant(value)) is not None
    }

    def traced(*inputs: Variable) -> list[Variable]:
        xs = list(map(independent, inputs[:count]))
        values = constants | dict(zip(body.inputs, [*xs, *inputs[count:]]))
        for inner, step in steps:
            try:
                values.update(zip(inner.outputs, step(*map(values.get, inner.inputs))))
            except (ArithmeticError, IndexError, ValueError) as error:
                raise node_error(describe(inner), error) from error
        return gradients(values[body.outputs[0]], xs)

    return traced


@register("Gradient", domain=TRAINING, factory=True, check=_obstacle)
def bind_gradient(*, node: ir.Node, **_: Any) -> Callable[..., tuple[Array, ...]]:
    traced = _traced_gradient(node)

    def gradient(*inputs: Array) -> tuple[Array, ...]:
        found = traced(*map(Variable, inputs))
        return tuple(derivative.value.astype(x.dtype) for derivative, x in zip(found, inputs))

    return gradient
