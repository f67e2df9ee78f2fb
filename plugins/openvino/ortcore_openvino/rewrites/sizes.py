"""Reading computed shapes, to tell when a Reshape only does what a Transpose would."""

from typing import TypeAlias

import onnx_ir as ir

from ortcore.plugin import constant, dims, input_at, made_by, rank

# A number, or the size of a tensor's axis.
Size: TypeAlias = int | tuple[ir.Value, int]


def sizes_of(value: ir.Value) -> list[Size]:
    return [(value, axis) if size is None else size for axis, size in enumerate(dims(value) or ())]


def entries(vector: ir.Value | None) -> list[Size] | None:
    """The elements of a shape tensor, if it is only cut and joined from shapes and constants."""
    if (array := constant(vector)) is not None:
        return array.ravel().tolist()
    node = made_by(vector, "Shape", "Concat", "Slice", "Gather", "Unsqueeze", "Squeeze")
    if node is None or rank(vector) not in (0, 1) or (first := node.inputs[0]) is None:
        return None
    if node.op_type == "Shape":
        window = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        return None if first.shape is None else sizes_of(first)[window]
    if node.op_type == "Concat":
        parts = [entries(operand) for operand in node.inputs]
        return None if None in parts else [size for part in parts for size in part or ()]
    whole = entries(first)
    if whole is None or node.op_type in ("Unsqueeze", "Squeeze"):
        return whole
    operands = [constant(operand) for operand in node.inputs[1:3]]
    numbers = [n for array in operands if array is not None for n in array.ravel().tolist()]
    if node.op_type == "Gather":
        in_range = all(-len(whole) <= index < len(whole) for index in numbers)
        return [whole[index] for index in numbers] if numbers and in_range else None
    is_plain = len(numbers) == 2 and input_at(node, 4) is None
    return whole[numbers[0] : numbers[1]] if is_plain else None


def swapped_through_reshapes(value: ir.Value | None) -> ir.Value | None:
    """The tensor whose last two axes `value` swaps by merging the others, as PyTorch exports it."""
    outer = made_by(value, "Reshape")
    swap = made_by(outer.inputs[0], "Transpose") if outer else None
    inner = made_by(swap.inputs[0], "Reshape") if swap else None
    if not (outer and swap and inner) or (x := inner.inputs[0]) is None:
        return None
    sizes, merged = sizes_of(x), entries(inner.inputs[1]) or []
    if len(sizes) < 3 or tuple(swap.attributes.get_ints("perm") or ()) != (0, 2, 1):
        return None
    is_swap = entries(outer.inputs[1]) == [*sizes[:-2], sizes[-1], sizes[-2]]
    return x if is_swap and merged[1:] == sizes[-2:] and 0 not in sizes else None
