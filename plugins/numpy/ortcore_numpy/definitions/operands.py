"""Checks and arithmetic on shapes that may be only partly known."""

import itertools
from collections.abc import Collection, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ortcore.plugin import dims, input_at, tensor_dtype

Dim: TypeAlias = int | None
Dims: TypeAlias = tuple[Dim, ...]

FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
INDICES = (ir.DataType.INT32, ir.DataType.INT64)


def given(node: ir.Node, position: int) -> bool:
    return input_at(node, position) is not None


def given_together(node: ir.Node, *positions: int) -> None:
    if len({given(node, position) for position in positions}) > 1:
        raise ValueError(f"inputs {', '.join(map(str, positions))} must be given together")


def common_type(
    node: ir.Node, allowed: Collection[ir.DataType], *positions: int
) -> ir.DataType | None:
    """The element type that the inputs at `positions` must share."""
    shared = None
    for position in positions:
        dtype = tensor_dtype(input_at(node, position))
        if dtype is None:
            continue
        expected = allowed if shared is None else (shared,)
        if dtype not in expected:
            names = " or ".join(each.name.lower() for each in expected)
            raise ValueError(f"input {position} must be {names}, not {dtype.name.lower()}")
        shared = dtype
    return shared


def shape_of(node: ir.Node, position: int, *ranks: int) -> Dims | None:
    """The input's shape, which must have one of `ranks` if any are named."""
    shape = dims(input_at(node, position))
    if shape is not None and ranks and len(shape) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ValueError(f"input {position} must have rank {expected}, not {len(shape)}")
    return shape


def shaped(node: ir.Node, position: int, *expected: Dim) -> Dims:
    """The input's shape, checked against `expected` and completed from it."""
    shape = shape_of(node, position, len(expected))
    if shape is None:
        return expected
    return tuple(
        agreed(f"dimension {axis} of input {position}", found, wanted)
        for axis, (found, wanted) in enumerate(zip(shape, expected))
    )


def agreed(what: str, found: Dim, expected: Dim) -> Dim:
    if found is not None and expected is not None and found != expected:
        raise ValueError(f"{what} is {found}, but must be {expected}")
    return expected if found is None else found


def integer(node: ir.Node, name: str, default: int = 0) -> int:
    attribute = node.attributes.get(name)
    if attribute is not None and attribute.type != ir.AttributeType.INT:
        raise ValueError(f"attribute {name} must be an integer")
    return default if attribute is None else attribute.value


def integers(node: ir.Node, name: str, default: Sequence[int] = ()) -> tuple[int, ...]:
    attribute = node.attributes.get(name)
    if attribute is not None and attribute.type != ir.AttributeType.INTS:
        raise ValueError(f"attribute {name} must be a list of integers")
    return tuple(default if attribute is None else attribute.value)


def positive(node: ir.Node, name: str, default: int = 0) -> int:
    value = integer(node, name, default)
    if value <= 0:
        raise ValueError(f"attribute {name} must be positive, not {value}")
    return value


def total(*sizes: Dim) -> Dim:
    known = [size for size in sizes if size is not None]
    return sum(known) if len(known) == len(sizes) else None


def times(size: Dim, factor: Dim) -> Dim:
    return None if size is None or factor is None else size * factor


def split(size: Dim, parts: int) -> Dim:
    if size is not None and size % parts:
        raise ValueError(f"a dimension of {size} cannot be split into {parts} equal parts")
    return None if size is None else size // parts


def broadcast(left: Dims | None, right: Dims | None) -> Dims | None:
    if left is None or right is None:
        return None
    pairs = itertools.zip_longest(reversed(left), reversed(right), fillvalue=1)
    backwards = [
        b if a == 1 else a if b == 1 else agreed("a broadcast dimension", a, b) for a, b in pairs
    ]
    return tuple(reversed(backwards))


def matmul_shape(left: Dims | None, right: Dims | None) -> Dims | None:
    """The shape of a matrix multiplication's result."""
    if left is None or right is None:
        return None
    if not left or not right:
        raise ValueError("a matrix multiplication takes no scalar")
    agreed("the inner dimension", left[-1], right[-2:][0])
    batch = broadcast(left[:-2], right[:-2]) or ()
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


def gemm_shape(node: ir.Node, left: int, right: int) -> Dims | None:
    a, b = shaped(node, left, None, None), shaped(node, right, None, None)
    return matmul_shape(
        a[::-1] if integer(node, "transA") else a, b[::-1] if integer(node, "transB") else b
    )
