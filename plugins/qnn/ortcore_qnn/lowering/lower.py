"""Lowering units one after another, and giving the QNN graph its inputs and outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Context,
    Refusal,
    Unsupported,
    definition_of,
    describe,
    element_type,
    has_definition,
    inconsistency,
    reads,
    static_shape,
)
from ortcore.plugin import constant as constant_data
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.spec import GraphSpec, Tensor
from ortcore_qnn.builders import BUILDERS
from ortcore_qnn.interface import Interface, Limit, input_limit, output_limit
from ortcore_qnn.lowering import algebra
from ortcore_qnn.lowering.layout import MAX_RANK
from ortcore_qnn.lowering.net import Encoding, Net
from ortcore_qnn.lowering.operand import (
    BOOL,
    FLOAT,
    INT,
    Malformed,
    Operand,
    constant,
    storage_type,
)
from ortcore_qnn.lowering.overflow import watch_overflows
from ortcore_qnn.lowering.quantization import dequantized, is_quantize, result_encoding
from ortcore_qnn.lowering.units import Unit, find_units

# Operators that read quantized integers, and those that write them.
READS_QUANTIZED = frozenset({"DequantizeLinear", "QLinearConv", "QLinearMatMul"})
WRITES_QUANTIZED = frozenset({"QuantizeLinear", "QLinearConv", "QLinearMatMul"})


@dataclass(frozen=True)
class SessionSetup:
    """What every lowering in one session shares."""

    backend: Backend
    context: Context
    # Whether the host quantizes a partition's float inputs and dequantizes its results.
    host_quantizes: bool


@dataclass(frozen=True)
class Lowered:
    spec: GraphSpec
    interface: Interface


def value_dtype(value: ir.Value) -> Any:
    """The value's NumPy type, if the NPU can carry it."""
    dtype = element_type(value)
    if dtype.isbuiltin != 1 or dtype.kind not in "fiub":
        raise Unsupported(f"QNN has no {str(value.dtype).lower()} tensors", "type")
    return dtype


class Lowering:
    def __init__(self, setup: SessionSetup, inputs: Sequence[ir.Value]) -> None:
        self._net = Net(setup.backend, setup.host_quantizes)
        self._context = setup.context
        self._inputs = {value: position for position, value in enumerate(inputs)}
        self._operands: dict[ir.Value, Operand] = {}

    def lower(self, unit: Unit, subject: str | None = None) -> None:
        """Add the unit by the best way that the library accepts, or raise `Unsupported`."""
        node = unit.nodes[-1]
        subject = subject or describe(node)
        for reason in filter(None, map(inconsistency, unit.nodes)):
            raise Unsupported(reason, "shape")
        try:
            results = self._build(unit, subject)
        except Unsupported as error:
            if unit.fused or isinstance(error, Malformed) or not has_definition(node):
                raise
            try:
                results = self._expand(node, subject)
            except Unsupported as inner:
                raise inner if error.code == "operator" else error from None
        for value, result in zip(unit.outputs, results):
            if static_shape(value) not in (None, result.shape):
                shapes = f"{list(result.shape)}, where ONNX infers {static_shape(value)}"
                raise Unsupported(f"its result on QNN would have the shape {shapes}", "shape")
            self._operands[value] = result

    def _build(self, unit: Unit, subject: str) -> Sequence[Operand]:
        net, node = self._net, unit.nodes[-1]
        builder = unit.fused or find_builder(node)
        given = [None if value is None else self._operand(value) for value in unit.inputs]
        if given and given[0] and not given[0].size and node.op_type != "Concat":
            raise Unsupported("QNN has no empty tensors", "shape")

        def attempt(target: Encoding | None, prepare: Callable[[Operand], Operand]) -> Any:
            with net.attempt(subject, target):
                results = builder(net, *(x and prepare(x) for x in given))
            results = results if isinstance(results, tuple | list) else [results]
            if any(value.name for value in unit.outputs[len(results) :]):
                raise Unsupported(f"QNN computes only the first {len(results)} of its outputs")
            return results

        if is_quantize(node) or node.op_type in READS_QUANTIZED:
            return attempt(None, lambda x: x)
        for value, x in zip(unit.inputs, given):
            if value is not None and x and x.quant and value_dtype(value).kind != "f":
                raise Unsupported("QNN reads quantized integers only to dequantize them", "type")
        if target := _integer_target(unit, given):
            try:
                return attempt(target, lambda x: x)
            except Unsupported as error:
                self._context.log.info("QNN computes %s in float16: %s", subject, error)
        try:
            return attempt(None, lambda x: dequantized(net, x))
        except Unsupported:
            if not any(x and x.dtype == BOOL for x in given):
                raise
        # Most operators that move or compare data lack a version for booleans.
        keep = given[0] if node.op_type == "Where" else None
        results = attempt(None, lambda x: x if x is keep or x.dtype != BOOL else self._as_int(x))
        return [
            algebra.cast(net, y, storage_type(value_dtype(v)))
            for v, y in zip(unit.outputs, results)
        ]

    def _as_int(self, x: Operand) -> Operand:
        return algebra.cast(self._net, x, INT)

    def _expand(self, node: ir.Node, subject: str) -> Sequence[Operand]:
        def lacks_builder(inner: ir.Node) -> bool:
            return inner.op_type == node.op_type or not BUILDERS.knows(inner.domain, inner.op_type)

        wanted = [value for value in node.outputs if value.name]
        if node.op_type == "Celu" and node.attributes.get_float("alpha", 1.0) < 0:
            raise Unsupported("ONNX's function for Celu holds only for a positive alpha")
        graph = definition_of(node, wanted, self._context, lacks_builder)
        outer = {value.name: value for value in reads(node)}
        self._operands |= {value: self._operand(outer[value.name]) for value in graph.inputs}
        with self._net.attempt(subject):
            for unit in find_units(list(graph)):
                self.lower(unit, subject)
        results = dict(zip(wanted, map(self._operand, graph.outputs)))
        return [results.get(value) or _placeholder(value) for value in node.outputs]

    def _operand(self, value: ir.Value) -> Operand:
        if value in self._operands:
            return self._operands[value]
        if (data := constant_data(value)) is not None:
            if data.dtype == object:
                raise Unsupported("QNN has no string tensors", "type")
            return self._operands.setdefault(value, constant(data))
        dtype, shape = value_dtype(value), static_shape(value)
        if shape is None or value not in self._inputs:
            raise Unsupported(f"the shape of {value.name!r} depends on data", "shape")
        if 0 in shape:
            return self._operands.setdefault(value, constant(np.empty(shape, dtype)))
        stored = shape if 0 < len(shape) <= MAX_RANK else (math.prod(shape),)
        tensor = Tensor(storage_type(dtype), stored)
        self._net.inputs[tensor] = self._inputs[value]
        return self._operands.setdefault(value, Operand.of(tensor, shape))

    def is_constant_mask(self, value: ir.Value) -> bool:
        return self._operands[value].masked and self._operands[value].is_constant

    def output(self, value: ir.Value) -> Tensor:
        """The value as the host reads it: with its axes in ONNX's order."""
        net, x = self._net, self._operand(value)
        if static_shape(value) is None and not 0 < x.rank <= MAX_RANK:
            raise Unsupported(
                f"{value.name!r} would leave QNN flat, and has no known shape", "shape"
            )
        with net.attempt(f"the result {value.name!r}"):
            if value_dtype(value).kind == "f" and (x.is_constant or not net.host_quantizes):
                x = dequantized(net, x)
            return net.tensor(net.reshape(x, [-1]) if x.rank > MAX_RANK else x)

    def finish(self, outputs: Sequence[tuple[ir.Value, Tensor]]) -> Lowered:
        net, names = self._net, _PortNames()
        results: dict[str, Tensor] = {}
        limits: list[tuple[str, Limit]] = []
        watched = watch_overflows(net, [tensor for _, tensor in outputs])
        for (value, _), tensor in zip(outputs, watched):
            is_computed = tensor.data is None and tensor not in net.inputs
            name = names.fresh(value.name)
            # An output must be written by an operator, and can have only one name.
            is_free = is_computed and tensor not in results.values()
            results[name] = tensor if is_free else net.moved("Reshape", tensor, tensor.shape)
            limits += [(name, output_limit(str(value.name)))] if tensor.dtype == FLOAT else []
        returned = list(results)
        ports = {tensor: name for name, tensor in results.items()}
        for tensor, _ in net.limits:
            if tensor not in ports and tensor not in net.inputs:
                ports[tensor] = names.fresh(None)
                results[ports[tensor]] = tensor
        ops, needed = net.needed_for(results.values())
        values, guarded = list(self._inputs), {tensor for tensor, _ in net.limits}
        fed: dict[str, Tensor] = {}
        positions, first = {}, []
        for tensor, position in net.inputs.items():
            if tensor in needed or tensor in guarded:
                value = values[position]
                name = ports[tensor] = names.fresh(value.name)
                positions[name] = position
                fed |= {name: tensor} if tensor in needed else {}
                if (dtype := value_dtype(value)).kind == "f" or dtype.itemsize >= 4:
                    first.append((name, input_limit(str(value.name), dtype)))
        limits = [*first, *((ports[tensor], limit) for tensor, limit in net.limits), *limits]
        return Lowered(GraphSpec(ops, fed, results), Interface(positions, returned, limits))


class _PortNames:
    """Keeps ONNX's names where it can: ONNX Runtime finds a QNN context's tensors by them."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def fresh(self, name: str | None) -> str:
        if not name or not name.isprintable() or name.startswith("$") or name in self._taken:
            name = f"$port{len(self._taken)}"
        self._taken.add(name)
        return name


def find_builder(node: ir.Node) -> Callable[..., Any]:
    found = BUILDERS.find(node)
    if isinstance(found, Refusal):
        raise Unsupported(found.detail.replace("no kernel for", "QNN has nothing for"), found.code)
    return found.bind(node)


def _placeholder(unused: ir.Value) -> Operand:
    return Operand.of(Tensor(FLOAT, static_shape(unused) or ()))


def _integer_target(unit: Unit, given: Sequence[Operand | None]) -> Encoding | None:
    """The result's encoding, if the unit lies between DequantizeLinear and QuantizeLinear."""
    reals = [x for x in given if x and x.dtype == FLOAT]
    if not any(x.quant for x in reals) or not all(x.quant or x.is_constant for x in reals):
        return None
    return result_encoding(unit.outputs[0])
