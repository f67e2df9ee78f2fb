"""Matrix multiplications and convolutions whose input is quantized at each run."""

import onnx_ir as ir

from ortcore.plugin import Array, attributes, constant, either_order, feeds_only, input_at, made_by
from ortcore_openvino.rewrites.editing import insert, replace

_Factors = list[ir.Value | None]


def fuse_dynamic_matmul(node: ir.Node) -> bool:
    """cast(integer_matmul(quantize(x), w)) * x_scale * w_scale, where `node` is the last Mul."""
    for factors in _groupings(node):
        cast = feeds_only(factors[0], "Cast")
        matmul = feeds_only(cast.inputs[0], "MatMulInteger", "ConvInteger") if cast else None
        if matmul is None or node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        for x_scale, w_scale in (factors[1:], factors[:0:-1]):
            x = unquantized(matmul.inputs[0], x_scale, input_at(matmul, 2))
            w, zero = matmul.inputs[1], input_at(matmul, 3)
            is_matmul = matmul.op_type == "MatMulInteger"
            if x is None or not fits(constant(w), w_scale, zero, is_matmul=is_matmul):
                continue
            op_type = "DynamicMatMul" if is_matmul else "DynamicConv"
            given = attributes(matmul, defaults=False)
            fused = insert(node, op_type, [x, w, w_scale, zero], named_after=matmul, **given)
            replace(node.outputs[0], fused)
            return True
    return False


def _groupings(node: ir.Node) -> list[_Factors]:
    """The three factors of two nested Mul nodes, with each in turn first."""
    found: list[_Factors] = []
    for a, b in either_order(node):
        if inner := made_by(b, "Mul"):
            found += [[a, *inner.inputs], *([c, d, a] for c, d in either_order(inner))]
    return found


def unquantized(
    codes: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None
) -> ir.Value | None:
    """The float tensor, if these are the three outputs of one DynamicQuantizeLinear."""
    quantizer = made_by(codes, "DynamicQuantizeLinear")
    if quantizer is None or tuple(quantizer.outputs) != (codes, scale, zero):
        return None
    return quantizer.inputs[0]


def fits(
    w: Array | None, scale: ir.Value | None, zero: ir.Value | None, *, is_matmul: bool = True
) -> bool:
    """Whether the weights are constant, with one scale and zero point or one for each column."""
    if w is None or (is_matmul and w.ndim != 2):
        return False
    shapes = [(), (1,), w.shape[1:]] if is_matmul else [(), (1,)]
    parameters = [constant(value) for value in (scale, zero) if value is not None]
    return all(array is not None and array.shape in shapes for array in parameters)


def fuse_dynamic_contrib(node: ir.Node) -> bool:
    """ONNX Runtime's own fusions of the pattern, which still quantize in a node apart."""
    given = [input_at(node, position) for position in range(9)]
    if node.op_type == "DynamicQuantizeMatMul":
        x, w, scale, zero, bias = given[:5]
    elif node.op_type == "MatMulIntegerToFloat":
        codes, w, x_scale, scale, x_zero, zero, bias = given[:7]
        x = unquantized(codes, x_scale, x_zero)
    else:
        codes, w, bias, x_scale, scale, mask, x_zero, zero, past = given
        x = unquantized(codes, x_scale, x_zero)
    if x is None or not fits(constant(w), scale, zero):
        return False
    result = insert(node, "DynamicMatMul", [x, w, scale, zero, bias])
    if node.op_type != "QAttention":
        replace(node.outputs[0], result)
        return True
    node.domain, node.op_type = result.producer().domain, "SelfAttention"  # type: ignore[union-attr]
    node.resize_inputs(3)
    for position, operand in enumerate((result, mask, past)):
        node.replace_input_with(position, operand)
    return True
