"""Finding the constant matrices that can be quantized, and the nodes that read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortcore.frontend import Array, Names, attributes, constant, describe, walk
from ortcore_cli.quantization.importance import importance

_FLOATS = {"float32", "float16", "bfloat16"}
# Smaller tables hold positions, token types or exact data, and would save little.
_LEAST_TABLE = 2048, 32
# In shorter rows, the scales and the padding outweigh what is saved.
_LEAST_INNER = 8


@dataclass(eq=False)
class Matrix:
    """Equal weights are one matrix, as an embedding and the output layer tied to it are."""

    name: str
    # A row for each output feature of a matrix multiplication, or each entry of a table.
    rows: Array
    nodes: list[ir.Node] = field(default_factory=list)
    # Of each column. None for a table that is only looked up.
    importance: Array | None = None

    @property
    def is_multiplied(self) -> bool:
        return self.importance is not None


def weight_operand(node: ir.Node) -> ir.Value | None:
    return node.inputs[0 if node.op_type == "Gather" else 1]


def find_matrices(
    graph: ir.Graph, folded: Mapping[str, ir.Value]
) -> tuple[list[Matrix], dict[str, str]]:
    """The matrices, and by node why its constant weights stay as they are.

    `folded` has the values that the model computes from constants, such as a weight's transpose.
    """

    def known(value: ir.Value | None) -> Array | None:
        return constant(folded.get(str(value.name), value)) if value else None

    names, refusals = Names(), {}
    alike: dict[object, list[Matrix]] = {}
    for node in walk(graph):
        if node.domain or node.op_type not in ("MatMul", "Gemm", "Gather"):
            continue
        operand = weight_operand(node)
        if operand is None or (weights := known(operand)) is None:
            continue
        is_lookup = node.op_type == "Gather"
        if is_lookup and not _is_embedding(node, weights):
            continue
        rows = weights if is_lookup or attributes(node).get("transB") else weights.T
        if reason := _refusal(rows):
            refusals[describe(node)] = reason
            continue
        similar = alike.setdefault((rows.shape, rows.dtype, rows[0].tobytes()), [])
        matrix = next((m for m in similar if np.array_equal(m.rows, rows)), None)
        if matrix is None:
            similar.append(matrix := Matrix(names.fresh(str(operand.name)), rows))
        matrix.nodes.append(node)
        if not is_lookup and not matrix.is_multiplied:
            matrix.importance = importance(node.inputs[0], rows.shape[1], known)
    return [matrix for similar in alike.values() for matrix in similar], refusals


def _is_embedding(gather: ir.Node, table: Array) -> bool:
    if table.ndim != 2 or table.dtype.name not in _FLOATS or attributes(gather)["axis"] % 2:
        return False
    return all(size >= least for size, least in zip(table.shape, _LEAST_TABLE))


def _refusal(rows: Array) -> str | None:
    if rows.dtype.name not in _FLOATS:
        return f"its weights are {rows.dtype.name}"
    if rows.ndim != 2:
        return "its weights are not one matrix"
    if rows.shape[1] < _LEAST_INNER or not rows.size:
        return "its weights are too few to gain from it"
    # Rounding may enlarge a weight, and must not make it infinite. NaN fails the comparison too.
    limit = float(ml_dtypes.finfo(rows.dtype).max) / 4
    with np.errstate(invalid="ignore"):
        is_bounded = -limit <= float(rows.min()) and float(rows.max()) <= limit
    return None if is_bounded else "its weights are not all finite, or come close to overflowing"
