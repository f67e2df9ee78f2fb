"""Which nodes OpenVINO computes correctly, and the reason for each that it does not."""

import onnx_ir as ir

from ortcore.plugin import (
    Context,
    Refusal,
    Unsupported,
    bodies,
    constant,
    definition_of,
    describe,
    dims,
    inconsistency,
    tensor_dtype,
)
from ortcore_openvino.branches import dependencies_of
from ortcore_openvino.building.tensor import INT_RANGE
from ortcore_openvino.lowerings import lowerings
from ortcore_openvino.ranges import oversized_constant
from ortcore_openvino.table import FLOATS, FUSED, NIBBLES, TENSORS, constant_operands

_MAX_RANK = 8
# These have no lowering: the nodes of their definitions in ONNX are lowered instead.
_BUILT_FROM_DEFINITIONS = frozenset(
    {"Attention", "RotaryEmbedding", "CausalConvWithState", "GeGLU", "SwiGLU", "CenterCropPad"}
    | {"MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
)
# Operators for which an empty constant stands for an operand left out, or for no axes.
_TAKE_EMPTY_CONSTANTS = ("Concat", "Resize", "Reshape", "Expand", "ConstantOfShape", "Reduce")


def needs_expanding(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _BUILT_FROM_DEFINITIONS


def operators() -> set[tuple[str, str]]:
    own = {(kernel.domain, kernel.op_type) for kernel in lowerings if kernel.domain != FUSED}
    return own | {("", op_type) for op_type in ("If", *_BUILT_FROM_DEFINITIONS)}


def refusal(node: ir.Node, graph: ir.Graph, context: Context) -> Refusal | None:
    if found := _refuse_values(node):
        return found
    if node.op_type == "If" and not node.domain:
        return _refuse_branching(node, graph, context)
    if node.domain == FUSED:
        return Refusal(node, "operator", f"the domain {FUSED} is not for models")
    kernel = lowerings.find(node)
    if isinstance(kernel, Refusal):
        return _refuse_definition(node, context) if needs_expanding(node) else kernel
    if reason := oversized_constant(node):
        return Refusal(node, "inexact", reason)
    if _is_empty(node):
        return Refusal(node, "shape", "OpenVINO's compiler crashes on tensors known to be empty")
    if operands := [value for value in constant_operands(node) if value.const_value is None]:
        needed = dependencies_of(operands, graph)
        if needed is None or needed.shapes:
            return Refusal(node, "shape", f"OpenVINO must know {operands[0].name!r} to compile it")
    return None


def _refuse_values(node: ir.Node) -> Refusal | None:
    for value in (*node.inputs, *node.outputs):
        if value is None or not value.name:
            continue
        dtype = tensor_dtype(value)
        if dtype not in TENSORS and not (dtype in NIBBLES and value.const_value is not None):
            if dtype is None:
                return Refusal(node, "type", f"{value.name!r} is not known to be a tensor")
            return Refusal(node, "type", f"OpenVINO does not compute {dtype.name.lower()} exactly")
        if value.shape is not None and len(value.shape) > _MAX_RANK:
            return Refusal(node, "shape", f"{value.name!r} has more than {_MAX_RANK} axes")
        if max(filter(None, dims(value) or ()), default=0) > INT_RANGE[1]:
            return Refusal(node, "shape", f"a size of {value.name!r} does not fit 32 bits")
    return None


def _is_empty(node: ir.Node) -> bool:
    """An empty input is no trouble: it is compiled as if its size were unknown."""
    if any(0 in (dims(value) or ()) for value in node.outputs):
        return True
    empty = [at for at, a in enumerate(map(constant, node.inputs)) if a is not None and not a.size]
    if node.op_type.startswith(_TAKE_EMPTY_CONSTANTS):
        return node.op_type not in ("Concat", "ConstantOfShape") and 0 in empty
    return bool(empty)


def _refuse_definition(node: ir.Node, context: Context) -> Refusal | None:
    wanted = [value for value in node.outputs if value.name]
    try:
        definition = definition_of(node, wanted, context, needs_expanding)
    except Unsupported as error:
        return error.refusal(node)
    for inner in definition:
        if found := refusal(inner, definition, context):
            return Refusal(node, found.code, f"in its definition, {found.detail}")
        if inner.op_type == "If" or any(v.const_value is None for v in constant_operands(inner)):
            return Refusal(node, "shape", "its definition depends on values known only in a run")
    return None


def _refuse_branching(node: ir.Node, graph: ir.Graph, context: Context) -> Refusal | None:
    needed = dependencies_of(filter(None, node.inputs), graph)
    if needed is None or any(value.dtype in FLOATS for value in needed.inputs):
        return Refusal(node, "operator", "its condition depends on the data")
    for body in bodies(node).values():
        for inner in body:
            # A node that cannot run lies in a branch that good inputs never take.
            if not inconsistency(inner) and (found := refusal(inner, graph, context)):
                return Refusal(node, found.code, f"{describe(inner)} in a branch: {found.detail}")
    return None
