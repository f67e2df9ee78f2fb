"""Plain tensors and operators to C structs, and back."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortcore_qnn.binding import structs
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.binding.spec import Op, Parameter, Quant, Tensor

_PLAIN_TYPES = {
    "int8": 0x008, "int16": 0x016, "int32": 0x032, "int64": 0x064,
    "uint8": 0x108, "uint16": 0x116, "uint32": 0x132, "uint64": 0x164,
    "float16": 0x216, "float32": 0x232, "float64": 0x264, "bool": 0x508,
}  # fmt: skip
_QUANTIZED_TYPES = {"int8": 0x308, "int16": 0x316, "int32": 0x332, "uint8": 0x408, "uint16": 0x416}
_TYPE_NAMES = {code: name for t in (_PLAIN_TYPES, _QUANTIZED_TYPES) for name, code in t.items()}
_PYTHON_SCALARS: dict[type, Any] = {bool: np.bool_, int: np.uint32, float: np.float32}
_PER_TENSOR, _PER_AXIS = 0, 1


def tensor_struct(tensor: Tensor, name: str, role: structs.Role) -> structs.Tensor:
    """The struct, which keeps alive all that it points to."""
    if min(tensor.shape, default=1) < 1:
        raise QnnError(f"QNN has no empty tensors, and this one has shape {list(tensor.shape)}")
    if tensor.nbytes >= 2**32:
        raise QnnError(f"a tensor of shape {list(tensor.shape)} is past QNN's limit of 4 GiB")
    data_type = (_QUANTIZED_TYPES if tensor.quant else _PLAIN_TYPES).get(tensor.dtype.name)
    if data_type is None:
        raise QnnError(f"QNN has no {'quantized ' if tensor.quant else ''}{tensor.dtype} tensors")
    struct = structs.Tensor(
        version=2,
        name=name.encode(),
        role=role,
        data_type=data_type,
        quantization=_quantization(tensor),
        rank=len(tensor.shape),
        dims=(ctypes.c_uint32 * len(tensor.shape))(*tensor.shape),
    )
    if tensor.data is not None:
        attach(struct, tensor, tensor.data)
    return struct


def attach(struct: structs.Tensor, tensor: Tensor, array: np.ndarray[Any, Any]) -> None:
    """Point `struct` at `array`. The library would read or write past a buffer that is short."""
    if array.dtype != tensor.dtype or array.shape != tensor.shape:
        raise QnnError(
            f"tensor {struct.name.decode()!r} is {tensor.dtype}{list(tensor.shape)}, "
            f"but its buffer is {array.dtype}{list(array.shape)}"
        )
    struct.buffer = np.require(array, requirements=["C", "A"])
    struct.data, struct.data_size = struct.buffer.ctypes.data, array.nbytes


def _quantization(tensor: Tensor) -> structs.Quantization:
    quant = tensor.quant
    if quant is None:
        return structs.Quantization(structs.UNDEFINED, structs.UNDEFINED)
    pairs = [structs.ScaleOffset(s, -z) for s, z in zip(quant.scales, quant.zero_points)]
    if quant.axis is None:
        return structs.Quantization(1, _PER_TENSOR, structs.Encoding(per_tensor=pairs[0]))
    if len(pairs) != tensor.shape[quant.axis]:
        raise QnnError(f"{len(pairs)} scales do not fit axis {quant.axis} of {list(tensor.shape)}")
    per_axis = structs.PerAxis(quant.axis, len(pairs), array_of(structs.ScaleOffset, pairs))
    return structs.Quantization(1, _PER_AXIS, structs.Encoding(per_axis=per_axis))


def read_tensor(struct: structs.Tensor) -> Tensor:
    """A graph input or output that the library described."""
    if struct.version & 0xFFFFFFFF not in (1, 2) or struct.data_type not in _TYPE_NAMES:
        raise QnnError(f"tensor {struct.name!r} has a layout or type that is not known")
    quant = None
    if struct.data_type in _QUANTIZED_TYPES.values():
        if struct.quantization.kind != _PER_TENSOR:
            raise QnnError(f"tensor {struct.name!r} is not quantized per tensor")
        pair = struct.quantization.encoding.per_tensor
        quant = Quant((pair.scale,), (-pair.offset,))
    dtype = np.dtype(_TYPE_NAMES[struct.data_type])
    return Tensor(dtype, tuple(struct.dims[: struct.rank]), quant)


def op_struct(op: Op, struct_of: Callable[[Tensor], structs.Tensor]) -> structs.OpConfig:
    """`struct_of` describes each tensor, those of parameters too, and keeps the result alive."""
    params = [_param(name, value, struct_of) for name, value in op.params.items()]
    return structs.OpConfig(
        version=1,
        name=op.name.encode(),
        package=b"qti.aisw",
        type=op.type.encode(),
        param_count=len(params),
        params=array_of(structs.Param, params),
        input_count=len(op.inputs),
        inputs=array_of(structs.Tensor, [struct_of(tensor) for tensor in op.inputs]),
        output_count=len(op.outputs),
        outputs=array_of(structs.Tensor, [struct_of(tensor) for tensor in op.outputs]),
    )


def _param(
    name: str, value: Parameter, struct_of: Callable[[Tensor], structs.Tensor]
) -> structs.Param:
    try:
        if type(value) in _PYTHON_SCALARS:
            value = _PYTHON_SCALARS[type(value)](value)
        elif not isinstance(value, np.generic | np.ndarray):
            value = np.array(value, np.uint32)
    except OverflowError:
        raise QnnError(f"parameter {name} is {value}, which does not fit uint32") from None
    if isinstance(value, np.ndarray):
        tensor = struct_of(Tensor(value.dtype, value.shape, data=value))
        return structs.Param(True, name.encode(), structs.ParamValue(tensor=tensor))
    assert isinstance(value, np.generic)
    bits = int.from_bytes(value.tobytes(), "little")
    scalar = structs.Scalar(_PLAIN_TYPES[value.dtype.name], bits)
    return structs.Param(False, name.encode(), structs.ParamValue(scalar=scalar))


def array_of(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)
