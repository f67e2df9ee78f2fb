"""Layer normalization, as exporters spelled it before ONNX had the operator."""

import onnx_ir as ir

from ortcore.plugin import attributes
from ortcore_openvino.rewrites.matching import (
    either_order,
    insert,
    made_by,
    operand_or_attribute,
    rank,
    replace,
    scalar,
)


def fuse_layer_normalization(node: ir.Node) -> bool:
    """(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon), over the last axes."""
    for centred, deviation in _quotients(node):
        x, axis = _uncentred(centred)
        root = made_by(deviation, "Sqrt")
        padded = made_by(root.inputs[0], "Add") if root else None
        for variance, epsilon in either_order(padded) if padded and x else ():
            squares, variance_axis = _averaged(variance)
            amount = scalar(epsilon, x)
            if amount is None or amount < 0 or variance_axis != axis:
                continue
            if _uncentred(_squared(squares)) == (x, axis):
                fused = insert(node, "Standardize", [x], axis=axis, epsilon=amount)
                replace(node.outputs[0], fused)
                return True
    return False


def _quotients(node: ir.Node) -> list[tuple[ir.Value | None, ir.Value | None]]:
    if node.op_type == "Div":
        return [(node.inputs[0], node.inputs[1])]
    pairs = [(a, made_by(b, "Reciprocal")) for a, b in either_order(node)]
    return [(numerator, inverse.inputs[0]) for numerator, inverse in pairs if inverse]


def _averaged(value: ir.Value | None) -> tuple[ir.Value | None, int | None]:
    """The operand of a mean over all axes from one on, and that axis."""
    mean = made_by(value, "ReduceMean")
    if mean and attributes(mean)["keepdims"] and (count := rank(mean.inputs[0])):
        axes = sorted(axis % count for axis in operand_or_attribute(mean, 1, "axes") or ())
        if axes and axes == list(range(axes[0], count)):
            return mean.inputs[0], axes[0]
    return None, None


def _uncentred(value: ir.Value | None) -> tuple[ir.Value | None, int | None]:
    if difference := made_by(value, "Sub"):
        x, axis = _averaged(difference.inputs[1])
        if x is difference.inputs[0]:
            return x, axis
    return None, None


def _squared(value: ir.Value | None) -> ir.Value | None:
    if (node := made_by(value, "Pow", "Mul")) is None:
        return None
    base, other = node.inputs
    is_square = scalar(other, base) == 2 if node.op_type == "Pow" else base is other
    return base if is_square else None
