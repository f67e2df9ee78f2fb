"""Which nodes QNN takes: each is lowered on trial, so the library's validation decides."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from ortcore.plugin import (
    Claim,
    Refusal,
    Unsupported,
    constant,
    has_definition,
    is_read,
    only_reader,
    shape_operands,
    static_shape,
    tensor_dtype,
)
from ortcore_qnn.lowering.lower import (
    READS_QUANTIZED,
    WRITES_QUANTIZED,
    Lowered,
    Lowering,
    SessionSetup,
    find_builder,
    value_dtype,
)
from ortcore_qnn.lowering.quantization import is_dequantize, is_quantize
from ortcore_qnn.lowering.units import Unit, find_units


def claim_nodes(setup: SessionSetup, free: Sequence[ir.Node]) -> Iterator[Claim | Refusal]:
    """A quantized operator stays with its DequantizeLinear and QuantizeLinear nodes."""
    units, offered = list(find_units(free)), set(free)
    faults: dict[ir.Node, Unsupported] = {}
    scales = _computing_scales(free)
    for unit in units:
        try:
            if unit.nodes[-1] in scales:
                raise Unsupported("a quantization scale in float16 would move the codes", "inexact")
            _check(setup, unit, offered)
        except Unsupported as error:
            faults |= dict.fromkeys(unit.nodes, error.with_traceback(None))
    faults |= dict(_abandoned_conversions(free, faults))
    yield from (error.refusal(node) for node, error in faults.items())
    left = offered - faults.keys()
    for unit in sorted(units, key=lambda unit: _is_conversion(unit.nodes[0])):
        if left.issuperset(unit.nodes):
            group = {*unit.nodes, *_own_conversions(unit)} & left
            left -= group
            yield Claim(*group)


def lower_alone(setup: SessionSetup, unit: Unit, others: set[ir.Node]) -> Lowered:
    """The unit as a QNN graph, with the DequantizeLinear nodes among `others` that it reads."""
    producers = dict.fromkeys(value.producer() for value in unit.inputs if value is not None)
    units = [Unit([n], n.inputs) for n in producers if n and n in others and is_dequantize(n)]
    units.append(unit)
    inputs = dict.fromkeys(value for each in units for value in each.inputs if value is not None)
    lowering = Lowering(setup, list(inputs))
    for each in units[:-1]:
        # One that fails is refused itself, and its result then comes from another provider.
        with contextlib.suppress(Unsupported):
            lowering.lower(each)
    lowering.lower(unit)
    # A constant mask cannot be a result, but it is meant for a node of the same partition.
    results = [v for v in unit.outputs if is_read(v) and not lowering.is_constant_mask(v)]
    return lowering.finish([(value, lowering.output(value)) for value in results])


def _check(setup: SessionSetup, unit: Unit, offered: set[ir.Node]) -> None:
    node = unit.nodes[-1]
    producers = (value.producer() for value in unit.inputs if value is not None)
    if node.op_type not in READS_QUANTIZED and any(
        producer and producer.op_type in WRITES_QUANTIZED for producer in producers
    ):
        raise Unsupported("QNN reads quantized integers only to dequantize them", "type")
    if not unit.fused and not has_definition(node) and not _is_shape_arithmetic(node):
        find_builder(node)
    is_constant = all(value.const_value is not None for value in filter(None, unit.inputs))
    if is_constant and not is_dequantize(node):
        raise Unsupported("all its inputs are constant", "constant")
    if not _waits_for_a_call(unit):
        lower_alone(setup, unit, offered)
        return
    # The core will offer the node again, with the shapes of a call.
    if not _is_shape_arithmetic(node):
        for value in filter(None, (*unit.inputs, *unit.outputs)):
            if value.name and value.const_value is None and value.type is not None:
                value_dtype(value)


def _computing_scales(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes with scalar results from which a QuantizeLinear's scale or zero point comes."""
    found: set[ir.Node] = set()
    pending = [value for node in nodes if is_quantize(node) for value in node.inputs[1:]]
    for value in pending:
        producer = value.producer() if value else None
        if producer and producer not in found and set(static_shape(value) or ()) <= {1}:
            found.add(producer)
            pending += [v for v in producer.inputs if static_shape(v) is not None]
    return found


def _is_shape_arithmetic(node: ir.Node) -> bool:
    """Once shapes are fixed these are constants, so they need no builder."""
    return not node.domain and node.op_type in ("Shape", "Size", "ConstantOfShape", "Range")


def _waits_for_a_call(unit: Unit) -> bool:
    node = unit.nodes[-1]
    tensors = [value for value in unit.inputs if tensor_dtype(value) is not None]
    if any(static_shape(value) is None for value in tensors):
        return True
    return any(constant(node.inputs[position]) is None for position in shape_operands(node))


def _is_conversion(node: ir.Node) -> bool:
    return is_quantize(node) or is_dequantize(node)


def _own_conversions(unit: Unit) -> Iterator[ir.Node]:
    for value in filter(None, unit.inputs):
        producer = value.producer()
        is_own = not value.is_graph_output() and set(value.consumers()) <= set(unit.nodes)
        if producer and is_dequantize(producer) and is_own:
            yield producer
    for reader in map(only_reader, unit.outputs):
        if reader and is_quantize(reader):
            yield reader


def _abandoned_conversions(
    free: Sequence[ir.Node], faults: Mapping[ir.Node, Unsupported]
) -> Iterator[tuple[ir.Node, Unsupported]]:
    """The Q and DQ nodes of refused operators, which the next provider needs to recognise them."""
    offered = set(free)
    for node in filter(_is_conversion, free):
        partners = [] if node in faults else _partners(node)
        if partners and all(other in faults or other not in offered for other in partners):
            why = faults.get(partners[0], "it was not offered")
            reason = f"it belongs to a {partners[0].op_type} that QNN does not take: {why}"
            yield node, Unsupported(reason, "group")


def _partners(conversion: ir.Node) -> Sequence[ir.Node]:
    """The quantized operators that a conversion is there for."""
    if is_dequantize(conversion):
        result = conversion.outputs[0]
        return [] if result.is_graph_output() else result.consumers()
    source = conversion.inputs[0] and conversion.inputs[0].producer()
    return [source] if source and any(map(is_dequantize, source.predecessors())) else []
