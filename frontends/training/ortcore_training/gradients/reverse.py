"""Reverse-mode differentiation: walking nodes backwards, and applying the rule of each."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from ortcore import errors
from ortcore.frontend import find_schema
from ortcore.plugin import Unsupported, captures, describe, extract, reads
from ortcore_training.gradients.builder import Builder
from ortcore_training.gradients.forward import Copier
from ortcore_training.gradients.table import DEFINITIONS, RULES, Call, Rule, Tensors, apply, flat
from ortcore_training.gradients.tensor import Tensor

_QUANTIZERS = "QuantizeLinear", "DynamicQuantizeLinear"
_NO_RULE = "it has no rule; ortcore.training.gradient_rule adds one"


class NoGradient(errors.NotImplemented):
    """A node that the gradients must pass through cannot be differentiated."""

    @property
    def lacks_shapes(self) -> bool:
        """Whether it might be, if more were known of the shapes."""
        return isinstance(self.__cause__, Unsupported) and self.__cause__.code == "shape"


def is_real(value: ir.Value) -> bool:
    """Whether it may hold floating-point numbers."""
    return value.dtype in (None, ir.DataType.UNDEFINED) or value.dtype.is_floating_point()


def differentiate(
    graph: Builder,
    start: int,
    seeds: Iterable[tuple[Tensor, Tensor | None]],
    wrt: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradients of `wrt` through the builder's nodes from `start` on.

    `seeds` pairs outputs with their gradients. None stands for zeros, which a tensor also gets
    where `wrt` repeats it.
    """
    nodes = graph.nodes[start:]
    varying = _varying(nodes, {x.value for x in wrt if x is not None})
    totals: dict[ir.Value, Tensor] = {}

    def add(x: Tensor | None, dx: Tensor | None) -> None:
        if x is not None and dx is not None and x.value in varying:
            totals[x.value] = totals[x.value] + dx if x.value in totals else dx

    for y, dy in seeds:
        add(y, dy)
    for node in reversed(nodes):
        dys = [totals.pop(value, None) for value in node.outputs]
        if any(dys):
            inputs = [Tensor(graph, v) if v else None for v in (*node.inputs, *captures(node))]
            with graph.named(f"{node.name}_grad"):
                for x, dx in zip(inputs, _through(Call(graph, node, varying), dys, inputs)):
                    add(x, dx)
    return [x and totals.pop(x.value, None) for x in wrt]


def _varying(nodes: Sequence[ir.Node], varying: set[ir.Value]) -> Collection[ir.Value]:
    """The values that move with those in `varying`.

    Quantized numbers count, so that a gradient cannot vanish in them unnoticed.
    """
    for node in nodes:
        rule = RULES.get((node.domain, node.op_type))
        # CastLike reads only the type of its second input.
        read = reads(node)[: 1 if node.op_type == "CastLike" else None]
        moved = [value for value in read if value in varying]
        if not moved or (rule and rule.function is flat):
            continue
        has_codes = node.op_type in _QUANTIZERS or not all(map(is_real, moved))
        for value in node.outputs:
            is_index = value.dtype in (ir.DataType.BOOL, ir.DataType.INT64)
            if is_real(value) or (has_codes and not is_index):
                varying.add(value)
    return varying


def _through(call: Call, dys: Tensors, inputs: Tensors) -> Tensors:
    """By the node's rule, or failing that by its definition."""
    reason: Exception = Unsupported(_NO_RULE)
    if rule := RULES.get((call.node.domain, call.node.op_type)):
        try:
            return _by_rule(rule, call, dys, inputs)
        except Unsupported as error:
            reason = error
    start = len(call.graph.nodes)
    try:
        if (outputs := _by_definition(call, inputs)) is not None:
            seeds = [(y, dy) for y, dy in zip(outputs, dys) if y is not None and dy is not None]
            if len(seeds) < len(list(filter(None, dys))):
                raise Unsupported("one of its outputs has no derivative")
            wrt = [x if call.needs(x) else None for x in inputs]
            found = differentiate(call.graph, start, seeds, wrt)
            return [x and dx and _fitted(call, dx, x) for x, dx in zip(inputs, found)]
    except Unsupported as error:
        reason = error
    raise NoGradient(f"No derivative is known for {describe(call.node)}: {reason}.") from reason


def _by_rule(rule: Rule, call: Call, dys: Tensors, inputs: Tensors) -> Tensors:
    if any(dys[1:]) and not rule.every_output:
        raise Unsupported("its rule differentiates only its first output")
    found = apply(rule.function, call.node, call, dys if rule.every_output else dys[0], *inputs)
    results: list[Tensor | None] = []
    for position, x in enumerate(inputs):
        if x is None or not call.needs(x):
            results.append(None)
            continue
        if position >= len(found):
            raise Unsupported(f"its rule gives no gradient for input {position}")
        dx = found[position]
        may_grow = any(y is not None and y.value is not x.value and y.dims != () for y in inputs)
        if dx is not None and rule.broadcasts and may_grow:
            dx = dx.sum_to(x)
        results.append(dx and _fitted(call, dx, x))
    return results


def _by_definition(call: Call, inputs: Tensors) -> Tensors | None:
    """The node's outputs again. Only the nodes that the gradients read will stay."""
    node, graph = call.node, call.graph
    if function := DEFINITIONS.get((node.domain, node.op_type)):
        return apply(function, node, *inputs)
    schema = find_schema(node.domain, node.op_type, node.version or 0)
    if schema is None or not schema.is_function:
        return None
    fed = list({x.value: x for x in inputs if x is not None and x.constant is None}.values())
    named = [value for value in node.outputs if value.name]
    alone = extract([node], named, [x.value for x in fed])
    alone.opset_imports.update(graph.opsets)
    body = graph.simplify(alone, expand=lambda inner: inner.op_type == node.op_type)
    if any(inner.op_type == node.op_type for inner in body):
        return None
    outputs = dict(zip(named, Copier(graph).run(body, fed)))
    return list(map(outputs.get, node.outputs))


def _fitted(call: Call, dx: Tensor, x: Tensor) -> Tensor:
    """A gradient has the shape of its tensor, and the type too unless that is quantized."""
    if dx.dims is not None and x.dims is not None:
        sizes = zip(dx.dims, x.dims)
        if dx.rank != x.rank or any(a != b and None not in (a, b) for a, b in sizes):
            raise errors.InvalidGraph(
                f"The gradient that {describe(call.node)} gives for {x.value.name!r} has shape "
                f"{dx.dims}, and that input has {x.dims}."
            )
    if x.dtype is not None and is_real(x.value) and x.dtype.bitwidth >= 16:
        dx = dx.cast(x.dtype)
    if (shape := call.graph.shapes.of(x.value)) is not None:
        call.graph.shapes.assign(dx.value, shape)
    return dx
