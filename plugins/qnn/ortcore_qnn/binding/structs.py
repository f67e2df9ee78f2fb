"""Memory layouts of the QNN core API 2.x on 64-bit systems."""

import ctypes
import enum
from ctypes import POINTER, c_char_p, c_float, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

UNDEFINED = 0x7FFFFFFF


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERMEDIATE = 3
    STATIC = 4


class Interface(ctypes.Structure):
    _fields_ = (
        ("backend_id", c_uint32),
        ("name", c_char_p),
        ("core_version", c_uint32 * 3),
        ("backend_version", c_uint32 * 3),
        ("functions", c_void_p * 49),
    )


class SystemInterface(ctypes.Structure):
    _fields_ = (
        ("backend_id", c_uint32),
        ("name", c_char_p),
        ("version", c_uint32 * 3),
        ("functions", c_void_p * 4),
    )


class ScaleOffset(ctypes.Structure):
    _fields_ = (("scale", c_float), ("offset", c_int32))


class PerAxis(ctypes.Structure):
    _fields_ = (("axis", c_int32), ("count", c_uint32), ("pairs", POINTER(ScaleOffset)))


class Encoding(ctypes.Union):
    _fields_ = (("per_tensor", ScaleOffset), ("per_axis", PerAxis), ("_size", c_uint8 * 32))


class Quantization(ctypes.Structure):
    _fields_ = (("definition", c_uint32), ("kind", c_uint32), ("encoding", Encoding))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("version", c_uint64),
        ("id", c_uint32),
        ("name", c_char_p),
        ("role", c_uint32),
        ("format", c_uint32),
        ("data_type", c_uint32),
        ("quantization", Quantization),
        ("rank", c_uint32),
        ("dims", POINTER(c_uint32)),
        ("memory_type", c_uint32),
        ("data", c_void_p),
        ("data_size", c_uint32),
        ("_dynamic_and_sparse", c_uint64 * 3),
    )


class Scalar(ctypes.Structure):
    _fields_ = (("data_type", c_uint32), ("bits", c_uint64))


class ParamValue(ctypes.Union):
    _fields_ = (("scalar", Scalar), ("tensor", Tensor))


class Param(ctypes.Structure):
    _fields_ = (("is_tensor", c_uint32), ("name", c_char_p), ("value", ParamValue))


class OpConfig(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("param_count", c_uint32),
        ("params", POINTER(Param)),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
    )


class GraphInfo(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
        ("_rest", c_uint64 * 5),
    )


class BinaryInfo(ctypes.Structure):
    """Version 3."""

    _fields_ = (
        ("version", c_uint64),
        ("backend_id", c_uint32),
        ("build", c_char_p),
        ("_versions_and_sizes", c_uint64 * 9),
        ("graph_count", c_uint32),
        ("graphs", POINTER(GraphInfo)),
        ("_metadata", c_uint64 * 3),
        ("soc_model", c_uint32),
    )


class ProfileEvent(ctypes.Structure):
    _fields_ = (("type", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p))


class PowerFunctions(ctypes.Structure):
    _fields_ = (("kind", c_uint32), ("create", c_void_p), ("destroy", c_void_p), ("set", c_void_p))


class CustomConfig(ctypes.Structure):
    _fields_ = (("option", c_uint32), ("block", POINTER(c_uint32)))


def words(*values: int) -> "ctypes.Array[c_uint32]":
    """A vendor-specific block, zero-filled past the largest of them."""
    return (c_uint32 * 32)(*values)


def pointer_list(items: list[Any]) -> Any:
    """A NULL-terminated array of pointers, which keeps `items` alive. None if there are none."""
    if not items:
        return None
    return (POINTER(type(items[0])) * (len(items) + 1))(*map(ctypes.pointer, items))


def custom_configs(blocks: "list[ctypes.Array[c_uint32]]") -> Any:
    return pointer_list([CustomConfig(0, block) for block in blocks])
