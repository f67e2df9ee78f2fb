"""From ONNX nodes to MIL operations, within a function that is being built."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Context,
    DeferredFaults,
    Kernel,
    Refusal,
    Unsupported,
    bodies,
    constant,
    definition_of,
    dims,
    element_type,
    has_definition,
    is_read,
)
from ortcore_coreml import sdk
from ortcore_coreml.agreement import disagreement
from ortcore_coreml.builders import BUILDERS
from ortcore_coreml.builders.table import TENSORS
from ortcore_coreml.mil import guards, shapes
from ortcore_coreml.mil.halves import HalfWatch
from ortcore_coreml.mil.tensor import (
    HALF,
    INT,
    MAX_RANK,
    SINGLE,
    BuildState,
    Dynamic,
    Tensor,
    build_state,
    mil_type,
    storage_type,
)
from ortcore_coreml.options import CoreMLOptions

# The elementwise operators whose faults wait to see whether a Where discards them.
_DEFERS_FAULTS = frozenset(
    {"Cast", "CastLike", "Identity", "Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Where"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"}
)


def onnx_type(value: ir.Value) -> np.dtype[Any]:
    dtype = element_type(value)
    if value.dtype not in TENSORS:
        raise Unsupported(f"Core ML has no {str(value.dtype).lower()}", "type")
    return dtype


def port_type(value: ir.Value) -> np.dtype[Any]:
    """How a value crosses a package's boundary, which has no bool and no narrow integers."""
    return SINGLE if onnx_type(value).kind == "f" else INT


def check_values(node: ir.Node) -> None:
    """Core ML's limits on types, ranks, sizes and empty tensors."""
    for value in (*filter(None, node.inputs), *filter(is_read, node.outputs)):
        onnx_type(value)
        if len(dims(value) or ()) > MAX_RANK:
            raise Unsupported(f"{value.name!r} has more than {MAX_RANK} axes", "shape")
        if math.prod(filter(None, dims(value) or ())) > shapes.MAX_ELEMENTS:
            raise Unsupported(f"{value.name!r} is too large for Core ML's 32-bit sizes", "shape")
    for value in filter(is_read, node.outputs):
        if 0 in (dims(value) or ()):
            raise Unsupported("Core ML has no empty tensors", "shape")


def has_builder(node: ir.Node) -> bool:
    return BUILDERS.knows(node.domain, node.op_type)


def find_builder(node: ir.Node) -> Kernel | None:
    """None for an operator that is built from ONNX's definition of it."""
    found = BUILDERS.find(node)
    if not isinstance(found, Refusal):
        return found
    if not (has_builder(node) or node.domain or bodies(node)) and has_definition(node):
        return None
    raise Unsupported(found.detail.replace("kernel", "builder"), found.code)


@contextlib.contextmanager
def building(
    inputs: Mapping[str, ir.Value], options: CoreMLOptions, context: Context
) -> Iterator[tuple[Any, "Lowering"]]:
    """A MIL function that takes these values under these names, open for adding operations."""
    is_half = options.precision == "FP16"
    opening = BuildState(HALF, context, HalfWatch()) if is_half else BuildState(SINGLE, context)
    with sdk.exclusive(), opening.opened():
        specs = {name: _placeholder(value) for name, value in inputs.items()}
        with sdk.mil().Function(specs, opset_version=sdk.target()) as function:
            given = {
                value: _from_port(Tensor(function.inputs[name]), value, position)
                for position, (name, value) in enumerate(inputs.items())
            }
            yield function, Lowering(given)


def _placeholder(value: ir.Value) -> Any:
    """Each dynamic axis gets a symbol of its own, since two of one name may differ in a call."""
    if (sizes := dims(value)) is None:
        raise Dynamic(f"the rank of {value.name!r} must be known")
    if 0 in sizes:
        raise Unsupported("Core ML has no empty tensors", "shape")
    shape = [size or sdk.mil().get_new_symbol() for size in sizes] or [1]
    return sdk.mil().Builder.placeholder(shape, mil_type(port_type(value)))


def _from_port(x: Tensor, value: ir.Value, position: int) -> Tensor:
    dtype = onnx_type(value)
    if dims(value) == ():
        x = shapes.squeeze(x, [0])
    if storage_type(dtype) == INT:
        x.source = position
        return x.within(*guards.type_range(dtype))
    return x.to(storage_type(dtype))


class Lowering:
    """Adds nodes to the open MIL function, and keeps the tensor of each value."""

    def __init__(self, given: Mapping[ir.Value, Tensor]) -> None:
        self._tensors = dict(given)
        # The values that are computed from shapes alone.
        self._from_sizes: set[ir.Value] = set()
        self._faults = DeferredFaults(lambda *alarm: build_state().alarms.append(alarm))

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = Tensor(constant(value))
        return self._tensors[value]

    def used(self, value: ir.Value) -> Tensor:
        """The value's tensor, for a reader that may use any of its elements."""
        self._faults.use(value)
        return self.tensor(value)

    def lower(self, node: ir.Node) -> None:
        kernel = find_builder(node)
        if reason := disagreement(node):
            raise Unsupported(reason, "shape")
        check_values(node)
        self._track_sizes(node)
        if kernel is None:
            self._lower_definition(node)
            return
        operands = [self.tensor(value) if value else None for value in node.inputs]
        alarms = build_state().alarms
        first_new = len(alarms)
        results = kernel.bind(node)(*operands)
        self._keep(node, results if isinstance(results, tuple) else [results])
        if node.op_type in _DEFERS_FAULTS:
            self._faults.of(node.outputs[0]).update(alarms[first_new:])
            del alarms[first_new:]
            self._faults.pass_through(node, operands)
        else:
            self._faults.use(*node.inputs)

    def _keep(self, node: ir.Node, results: Sequence[Tensor | None]) -> None:
        for position, value in enumerate(node.outputs):
            if not is_read(value):
                continue
            if position >= len(results) or (result := results[position]) is None:
                raise Unsupported(f"Core ML does not give output {position} of {node.op_type}")
            if result.dtype == INT:
                result = guards.as_type(result, onnx_type(value))
            elif onnx_type(value) == HALF:
                # A node of a float16 model rounds its result, whatever it computes in.
                result = result.halved()
            if len(known := dims(value) or ()) == result.rank:
                result.shape = tuple(own or size for own, size in zip(result.shape, known))
            self._tensors[value] = result

    def _track_sizes(self, node: ir.Node) -> None:
        read = (value for value in node.inputs if value and value.const_value is None)
        if node.op_type in ("Shape", "Size") or self._from_sizes.issuperset(read):
            is_float = any(onnx_type(v).kind == "f" for v in filter(is_read, node.outputs))
            if is_float and build_state().floats == HALF and node.op_type == "Cast":
                raise Dynamic("it computes with sizes as floats, which float16 would round")
            self._from_sizes.update(node.outputs)

    def _lower_definition(self, node: ir.Node) -> None:
        """An operator that ONNX defines as a function of others."""
        wanted = list(filter(is_read, node.outputs))
        definition = definition_of(
            node, wanted, build_state().context, lambda n: not has_builder(n)
        )
        for inner in definition:
            if not has_builder(inner):
                raise Unsupported(f"no builder for {inner.op_type}, in its definition", "operator")
        outer = {value.name: value for value in node.inputs if value}
        lowering = Lowering({value: self.used(outer[value.name]) for value in definition.inputs})
        for inner in definition:
            lowering.lower(inner)
        self._tensors.update(zip(wanted, map(lowering.used, definition.outputs)))

    def to_port(self, value: ir.Value) -> Tensor:
        """The value as a package returns it."""
        x = self.used(value)
        return shapes.with_rank(x.to(port_type(value)), 1)
