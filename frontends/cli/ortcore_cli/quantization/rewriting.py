"""A copy of a model in which chosen matrices are quantized."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.frontend import (
    Array,
    Model,
    Names,
    attributes,
    bodies,
    constant_value,
    find_schema,
    input_at,
    reads,
    remove_dead_nodes,
    value_names,
    walk,
)
from ortcore_cli.quantization.matrices import Matrix, weight_operand
from ortcore_cli.quantization.rounding import Bytes, Nibbles

MICROSOFT = "com.microsoft"
_FLOAT = ir.DataType.FLOAT
# MatMulNBits may round its activations to int8, a block at a time.
_INT8_ACCURACY = 4
# The first opsets in which Mul broadcasts, and that have DynamicQuantizeLinear.
_BROADCASTING_OPSET, _DYNAMIC_OPSET = 7, 11
# Between opsets 7 and 11, the other operators that remain only gained types and options.
_RESPELLED = {"BatchNormalization", "Clip", "Dropout", "Pad", "Resize", "Scan", "Slice", "TopK"}


def quantized(model: Model, rounded: Mapping[Matrix, Bytes | Nibbles]) -> Model:
    """Initializers that went into a quantized matrix can no longer be fed."""
    graph = model.graph.clone()
    copies = dict(zip(walk(model.graph), walk(graph)))
    codes = {copies[node]: (m, found) for m, found in rounded.items() for node in m.nodes}
    graph.opset_imports[""] = max(graph.opset_imports[""], _BROADCASTING_OPSET)
    if any(isinstance(found, Bytes) and m.is_multiplied for m, found in rounded.items()):
        _raise_opset(graph)
    rewriter = _Rewriter(graph)
    for node in filter(codes.__contains__, copies.values()):
        rewriter.replace(node, *codes[node])
    for node in reversed(list(walk(graph))):
        for body in bodies(node).values():
            remove_dead_nodes(body)
    remove_dead_nodes(graph)
    # ONNX Runtime refuses two nodes of one name, and nodes that had none were named at load.
    names = Names()
    for node in walk(graph):
        node.name = names.fresh(str(node.name))
    fixed = _sources(weight_operand(node) for matrix in rounded for node in matrix.nodes)
    overridable = [p for p in model.overridable if p.name in graph.initializers.keys() - fixed]
    return replace(model, graph=graph, overridable=tuple(overridable))


def _raise_opset(graph: ir.Graph) -> None:
    if graph.opset_imports[""] < _DYNAMIC_OPSET and all(map(_keeps_its_meaning, walk(graph))):
        graph.opset_imports[""] = _DYNAMIC_OPSET


def _keeps_its_meaning(node: ir.Node) -> bool:
    if node.domain:
        return True
    if (schema := find_schema("", node.op_type, _DYNAMIC_OPSET)) is None:
        return False
    is_same = schema.version == node.version or node.op_type not in _RESPELLED
    return is_same and not schema.definition.deprecated


def _sources(values: Iterable[ir.Value | None]) -> set[str]:
    """The names of these values, and of all that they are computed from."""
    pending, found = list(values), set()
    while pending:
        if (value := pending.pop()) and value.name not in found:
            found.add(str(value.name))
            pending += reads(maker) if (maker := value.producer()) else []
    return found


class _Rewriter:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._names = Names(value_names(graph))
        self._constants: dict[tuple[Matrix, str], ir.Value] = {}
        self._activations: dict[tuple[object, ir.Value], list[ir.Value]] = {}
        self._old: ir.Node

    def replace(self, node: ir.Node, matrix: Matrix, codes: Bytes | Nibbles) -> None:
        """Nodes must come in the graph's order, since they share their quantized activations."""
        self._old = node
        if node.op_type == "Gather":
            result = self._lookup(node.inputs[1], matrix, codes)
        else:
            result = self._gemm(node, matrix, codes)
        (output,) = node.outputs
        result.type, result.shape, name = output.type, output.shape, output.name
        output.replace_all_uses_with(result, replace_graph_outputs=True)
        output.name, result.name = "", name

    def _gemm(self, node: ir.Node, matrix: Matrix, codes: Bytes | Nibbles) -> ir.Value:
        """MatMul is Gemm with its default attributes."""
        given, left, bias = attributes(node), node.inputs[0], input_at(node, 2)
        assert left is not None
        if given.get("transA"):
            left = self._add("Transpose", left)
        if isinstance(codes, Bytes):
            result = self._by_bytes(left, matrix, codes)
        else:
            result = self._by_nibbles(left, matrix, codes)
        result = self._times(result, given.get("alpha", 1), matrix)
        if bias is None or not given["beta"]:
            return result
        return self._add("Add", result, self._times(bias, given["beta"], matrix))

    def _by_bytes(self, left: ir.Value, matrix: Matrix, codes: Bytes) -> ir.Value:
        weights, scales = self._byte_operands(matrix, codes)
        zero = self._constant(matrix, "zero_point", np.zeros((), np.int8))
        if self._graph.opset_imports[""] < _DYNAMIC_OPSET:
            operands = self._widened(left, matrix, codes), weights, scales, zero
            result = self._add("DynamicQuantizeMatMul", *operands, domain=MICROSOFT)
            return self._narrowed(result, matrix, codes)
        if (key := (self._old.graph, left)) not in self._activations:
            floats = self._widened(left, matrix, codes)
            self._activations[key] = self._node("DynamicQuantizeLinear", [floats], outputs=3)
        left, left_scale, left_zero = self._activations[key]
        sums = self._add("MatMulInteger", left, weights, left_zero, zero)
        sums = self._add("Cast", sums, to=int(_FLOAT))
        result = self._add("Mul", sums, self._add("Mul", left_scale, scales))
        return self._narrowed(result, matrix, codes)

    def _by_nibbles(self, left: ir.Value, matrix: Matrix, codes: Nibbles) -> ir.Value:
        result = self._add(
            "MatMulNBits",
            self._widened(left, matrix, codes),
            *self._nibble_operands(matrix, codes),
            domain=MICROSOFT,
            K=matrix.rows.shape[1],
            N=len(matrix.rows),
            accuracy_level=_INT8_ACCURACY,
            bits=4,
            block_size=2 * codes.codes.shape[2],
        )
        return self._narrowed(result, matrix, codes)

    def _lookup(self, indices: ir.Value | None, matrix: Matrix, codes: Bytes | Nibbles) -> ir.Value:
        """A table that is multiplied too is stored once, in the multiplication's layout."""
        if isinstance(codes, Nibbles):
            return self._narrowed(self._lookup_nibbles(indices, matrix, codes), matrix, codes)
        if matrix.is_multiplied:
            table = self._add("Transpose", self._byte_operands(matrix, codes)[0])
        else:
            table = self._constant(matrix, "codes", codes.codes)
        scales = self._constant(matrix, "row_scales", codes.scales[:, None])
        rows = self._add("Cast", self._add("Gather", table, indices), to=int(_FLOAT))
        rows = self._add("Mul", rows, self._add("Gather", scales, indices))
        return self._narrowed(rows, matrix, codes)

    def _lookup_nibbles(self, indices: ir.Value | None, matrix: Matrix, codes: Nibbles) -> ir.Value:
        weights, *parameters = self._nibble_operands(matrix, codes)
        (count, width), block_size = matrix.rows.shape, 2 * codes.codes.shape[2]
        shape = self._constant(matrix, "shape", np.array([count, codes.codes[0].size], np.int64))
        # Gather refuses an index out of range, for which GatherBlockQuantized would give zeros.
        numbers = self._constant(matrix, "row_numbers", np.arange(count, dtype=np.int32))
        rows = self._add(
            "GatherBlockQuantized",
            self._add("Reshape", weights, shape),
            self._add("Gather", numbers, indices),
            *parameters,
            domain=MICROSOFT,
            block_size=block_size,
        )
        if not width % block_size:
            return rows
        # Slice would drop the padding too, but its operands depend on the opset.
        columns = self._constant(matrix, "columns", np.arange(width, dtype=np.int64))
        return self._add("Gather", rows, columns, axis=-1)

    def _byte_operands(self, matrix: Matrix, codes: Bytes) -> list[ir.Value]:
        arrays = {"codes": codes.codes.T, "scales": codes.scales}
        return [self._constant(matrix, role, array) for role, array in arrays.items()]

    def _nibble_operands(self, matrix: Matrix, codes: Nibbles) -> list[ir.Value]:
        return [self._constant(matrix, role, array) for role, array in codes._asdict().items()]

    def _widened(self, value: ir.Value, matrix: Matrix, codes: Bytes | Nibbles) -> ir.Value:
        """Quantized nodes compute in the type of their scales, which may not be the model's."""
        is_same = matrix.rows.dtype == codes.scales.dtype
        return value if is_same else self._add("Cast", value, to=int(_FLOAT))

    def _narrowed(self, value: ir.Value, matrix: Matrix, codes: Bytes | Nibbles) -> ir.Value:
        if matrix.rows.dtype == codes.scales.dtype:
            return value
        return self._add("Cast", value, to=int(ir.DataType.from_numpy(matrix.rows.dtype)))

    def _times(self, value: ir.Value, factor: float, matrix: Matrix) -> ir.Value:
        if factor == 1:
            return value
        number = self._constant(matrix, f"times_{factor}", np.array(factor, matrix.rows.dtype))
        return self._add("Mul", value, number)

    def _constant(self, matrix: Matrix, role: str, array: Array) -> ir.Value:
        if (matrix, role) not in self._constants:
            value = constant_value(self._names.fresh(f"{matrix.name}_{role}"), array)
            self._graph.register_initializer(value)
            self._constants[matrix, role] = value
        return self._constants[matrix, role]

    def _add(self, op_type: str, *inputs: ir.Value | None, **given: Any) -> ir.Value:
        return self._node(op_type, inputs, **given)[0]

    def _node(
        self,
        op_type: str,
        inputs: Iterable[ir.Value | None],
        *,
        domain: str = "",
        outputs: int = 1,
        **given: int,
    ) -> list[ir.Value]:
        """Insert a node before the one that is being replaced."""
        name = f"{self._old.name}_{op_type}"
        opset = self._graph.opset_imports.setdefault(domain, 1)
        schema = find_schema(domain, op_type, opset)
        results = [ir.Value(name=self._names.fresh(name)) for _ in range(outputs)]
        node = ir.Node(
            domain,
            op_type,
            inputs,
            [ir.AttrInt64(key, number) for key, number in given.items()],
            outputs=results,
            version=schema.version if schema else opset,
            name=name,
        )
        self._old.prepend(node)
        return results
