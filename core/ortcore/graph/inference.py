"""The types and shapes of one node's outputs, by its operator's definition."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.operators import Operator
from ortcore.contract.types import Array
from ortcore.graph.corrections import corrected
from ortcore.graph.flat import flat_attributes
from ortcore.graph.nodes import constant, describe, dims, input_at
from ortcore.graph.schemas import Schema, find_schema
from ortcore.graph.serialize import node_to_proto
from ortcore.graph.types import (
    UNKNOWN,
    Dims,
    Info,
    parse_type,
    type_from_proto,
    type_name,
    type_to_proto,
)
from ortcore.graph.validate import check_node

# Larger constants decide no shape, and would make every node's signature differ.
_MAX_INTEGERS, _MAX_FLOATS = 4096, 8
_FAILURES = (onnx.shape_inference.InferenceError, RuntimeError, ValueError, IndexError)
# Older definitions count a last window that starts in the padding, which no runtime computes.
_POOLS, _POOLS_CORRECTED_IN = ("MaxPool", "AveragePool", "LpPool"), 22
# Operators whose output has the input's type and shape. ONNX infers MeanVarianceNormalization
# through a function body that is valid only for float32.
KEEP_TYPE = ("Identity", "MeanVarianceNormalization")


class Inferred(NamedTuple):
    outputs: list[Info]
    # Why the node would fail on inputs of the inferred shapes.
    inconsistency: str | None = None


def infer_custom(node: ir.Node, operator: Operator) -> Inferred:
    check_node(node, operator)
    try:
        if operator.max_inputs is not None and any(node.inputs[operator.max_inputs :]):
            raise ValueError(f"it has {len(node.inputs)} inputs of at most {operator.max_inputs}")
        results = operator.infer(node)
        if any(value.name for value in node.outputs[len(results) :]):
            raise ValueError(f"it has {len(node.outputs)} outputs of at most {len(results)}")
    except ValueError as error:
        raise InvalidGraph(f"{describe(node)} is invalid: {error}.") from None
    outputs: list[Info] = [
        (None if dtype is None else ir.TensorType(dtype), None if shape is None else tuple(shape))
        for dtype, shape in results
    ]
    return Inferred((outputs + [UNKNOWN] * len(node.outputs))[: len(node.outputs)])


class StandardInference:
    """Asks the onnx package, once for each distinct signature."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        self._answers: dict[Hashable, Inferred] = {}

    def __call__(self, node: ir.Node, schema: Schema) -> Inferred:
        if node.op_type in KEEP_TYPE and node.inputs[0] is not None:
            return Inferred([(node.inputs[0].type, dims(node.inputs[0]))])
        signature = (
            id(schema.definition),
            flat_attributes(node),
            tuple([value and _signature(value) for value in node.inputs]),
            tuple([bool(value.name) for value in node.outputs]),
        )
        if signature not in self._answers:
            self._answers[signature] = self._infer(node, schema)
        return self._answers[signature]

    def _infer(self, node: ir.Node, schema: Schema) -> Inferred:
        fallback = _types_by_constraint(node, schema)
        definition = _usable_definition(node, schema)
        if definition is None or any(v is not None and v.type is None for v in node.inputs):
            return Inferred(fallback)
        inconsistency = None
        for with_shapes in (True, False):
            try:
                found = self._ask(node, definition, with_shapes)
            except onnx.checker.ValidationError as error:
                types = ", ".join(type_name(value.type) for value in node.inputs if value)
                raise InvalidGraph(f"{describe(node)} on {types} is invalid: {error}") from None
            except _FAILURES as error:
                shapes = ", ".join(str(dims(value)) for value in node.inputs if value)
                inconsistency = inconsistency or f"{str(error).strip()} (input shapes: {shapes})"
            else:
                outputs = [info if info[0] else other for info, other in zip(found, fallback)]
                return Inferred(outputs, inconsistency)
        return Inferred(fallback, inconsistency)

    def _ask(self, node: ir.Node, definition: onnx.defs.OpSchema, with_shapes: bool) -> list[Info]:
        inputs = ["" if value is None else f"i{n}" for n, value in enumerate(node.inputs)]
        optional = onnx.defs.OpSchema.FormalParameterOption.Optional
        formals = definition.outputs
        outputs = [
            f"o{n}" if value.name or formals[min(n, len(formals) - 1)].option != optional else ""
            for n, value in enumerate(node.outputs)
        ]
        types, data = {}, {}
        for name, value in zip(inputs, node.inputs):
            if value is not None:
                sizes, array = _as_onnx_expects(node, value) if with_shapes else (None, None)
                types[name] = type_to_proto(value.type, sizes)
                if array is not None:
                    data[name] = onnx.numpy_helper.from_array(array)
        proto = node_to_proto(node, inputs, outputs)
        if node.attributes.get_string("auto_pad") not in (None, "", "NOTSET"):
            # Runtimes let auto_pad overrule pads; the package does the opposite.
            for attribute in [a for a in proto.attribute if a.name == "pads"]:
                proto.attribute.remove(attribute)
        found = onnx.shape_inference.infer_node_outputs(
            definition, proto, types, data, None, self._opsets
        )
        infos = [_info(found[name]) if name in found else UNKNOWN for name in outputs]
        return corrected(node, infos)


def _info(proto: onnx.TypeProto) -> Info:
    if not proto.tensor_type.HasField("shape"):
        return type_from_proto(proto), None
    sizes = [d.dim_value if d.HasField("dim_value") else None for d in proto.tensor_type.shape.dim]
    if any(size is not None and size < 0 for size in sizes):
        raise ValueError(f"an output would have the shape {sizes}")
    return type_from_proto(proto), tuple(sizes)


def _small_constant(value: ir.Value) -> Array | None:
    array = constant(value)
    if array is None or array.ndim > 1 or array.dtype == object:
        return None
    limit = _MAX_INTEGERS if array.dtype.kind == "i" and array.itemsize >= 4 else _MAX_FLOATS
    return array if array.size <= limit else None


def _as_onnx_expects(node: ir.Node, value: ir.Value) -> tuple[Dims | None, Array | None]:
    """An operand's shape and data, where inference rejects forms that runtimes accept."""
    sizes, array = dims(value), _small_constant(value)
    if node.op_type == "Range" and sizes in ((1,), (None,)):
        return (), None if array is None else array.reshape(())
    if node.op_type == "STFT" and value is node.inputs[0] and sizes and len(sizes) == 2:
        return (*sizes, 1), None
    if node.op_type == "Pad" and array is not None and value is input_at(node, 3):
        return sizes, array.astype("int64")
    return sizes, array


def _signature(value: ir.Value) -> Hashable:
    kind, array = value.type, _small_constant(value)
    return (
        kind.dtype if type(kind) is ir.TensorType else type_name(kind),
        dims(value),
        None if array is None else array.tobytes(),
    )


def _usable_definition(node: ir.Node, schema: Schema) -> onnx.defs.OpSchema | None:
    found: Schema | None = schema
    if node.op_type in _POOLS and node.attributes.get_int("ceil_mode"):
        found = find_schema("", node.op_type, max(schema.version, _POOLS_CORRECTED_IN))
    elif schema.definition.deprecated:  # The package refuses to look at these.
        found = find_schema(node.domain, node.op_type, schema.version - 1)
    return found.definition if found else None


def _types_by_constraint(node: ir.Node, schema: Schema) -> list[Info]:
    """What the type variables alone say: an output often shares one with an input."""
    definition = schema.definition
    bound = {
        constraint.type_param_str: parse_type(constraint.allowed_type_strs[0])
        for constraint in definition.type_constraints
        if len(constraint.allowed_type_strs) == 1
    }
    for formal, value in zip(definition.inputs, node.inputs):
        if value is not None and value.type is not None and formal.is_homogeneous:
            bound[formal.type_str] = value.type
    formals = [formal.type_str for formal in definition.outputs]
    variables = (formals[min(n, len(formals) - 1)] for n in range(len(node.outputs)))
    return [(bound.get(name) or parse_type(name), None) for name in variables]
