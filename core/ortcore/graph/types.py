"""Value types and shapes, between onnx_ir, protobuf and text."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.types import split_type

# ir.TensorType, ir.SequenceType, ir.OptionalType, MapType, or None where it is unknown.
Type: TypeAlias = Any
Dims: TypeAlias = tuple[int | None, ...]
# A value's type and, for a tensor of known rank, its dimensions.
Info: TypeAlias = tuple[Type, Dims | None]

UNKNOWN: Info = (None, None)


@dataclass(frozen=True)
class MapType:
    """The one ONNX type that onnx_ir lacks."""

    key: ir.DataType
    elem_type: Type
    dtype = ir.DataType.UNDEFINED
    denotation = None


@functools.lru_cache(maxsize=4096)
def shape_of(dims: tuple[int | str | None, ...] | None) -> ir.Shape | None:
    return None if dims is None else ir.Shape(dims, frozen=True)


def new_value(name: str | None, info: Info = UNKNOWN) -> ir.Value:
    return ir.Value(name=name, type=info[0], shape=shape_of(info[1]))


def element_type(number: int) -> ir.DataType:
    try:
        return ir.DataType(number)
    except ValueError:
        raise InvalidGraph(f"The model uses element type {number}, which ONNX lacks.") from None


def raw_size(tensor: onnx.TensorProto) -> int:
    """The bytes that a tensor of numbers takes, packed."""
    return -(-math.prod(tensor.dims) * element_type(tensor.data_type).bitwidth // 8)


def type_from_proto(proto: onnx.TypeProto) -> Type:
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        number = getattr(proto, kind).elem_type
        return ir.TensorType(element_type(number)) if number else None
    if kind == "map_type":
        values = type_from_proto(proto.map_type.value_type)
        return values and MapType(element_type(proto.map_type.key_type), values)
    if kind in ("sequence_type", "optional_type"):
        inner = type_from_proto(getattr(proto, kind).elem_type)
        return inner and (ir.SequenceType if kind == "sequence_type" else ir.OptionalType)(inner)
    return None


def dims_from_proto(proto: onnx.TypeProto) -> tuple[int | str | None, ...] | None:
    """A tensor's declared dimensions. Some exporters write -1 for a dynamic one."""
    if not proto.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _name(dim.dim_param)
        for dim in proto.tensor_type.shape.dim
    )


def _name(text: str | bytes) -> str | None:
    # Protobuf hands back bytes for a string field that is not UTF-8.
    return text if text and isinstance(text, str) else None


def type_to_proto(kind: Type, dims: Sequence[int | str | None] | None = None) -> onnx.TypeProto:
    if kind is None:
        return onnx.TypeProto()
    if isinstance(kind, ir.SequenceType):
        return onnx.helper.make_sequence_type_proto(type_to_proto(kind.elem_type))
    if isinstance(kind, ir.OptionalType):
        return onnx.helper.make_optional_type_proto(type_to_proto(kind.elem_type))
    if isinstance(kind, MapType):
        return onnx.helper.make_map_type_proto(int(kind.key), type_to_proto(kind.elem_type))
    return onnx.helper.make_tensor_type_proto(int(kind.dtype), dims)


def type_name(kind: Type) -> str:
    """The type as ONNX spells it: `seq(tensor(float))`. Empty if it is unknown."""
    if kind is None:
        return ""
    if isinstance(kind, ir.SequenceType):
        return f"seq({type_name(kind.elem_type)})"
    if isinstance(kind, ir.OptionalType):
        return f"optional({type_name(kind.elem_type)})"
    if isinstance(kind, MapType):
        return f"map({kind.key.name.lower()},{type_name(kind.elem_type)})"
    return f"tensor({kind.dtype.name.lower()})"


def parse_type(name: str) -> Type:
    """The inverse of `type_name`."""
    outer, inner = split_type(name)
    if outer == "tensor":
        return ir.TensorType(ir.DataType[inner.upper()])
    if outer == "map":
        key, _, values = inner.partition(",")
        values = values.strip() if "(" in values else f"tensor({values.strip()})"
        return MapType(ir.DataType[key.upper()], parse_type(values))
    if outer in ("seq", "optional"):
        return (ir.SequenceType if outer == "seq" else ir.OptionalType)(parse_type(inner))
    return None


def common_dims(first: Dims | None, second: Dims | None) -> Dims | None:
    """What holds of a tensor that may have either shape."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second))
