"""Reading tensors from a model, with each one's data checked against its shape."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from ortcore.contract.errors import InvalidGraph
from ortcore.contract.types import Array
from ortcore.graph import limits
from ortcore.graph.external import ExternalData
from ortcore.graph.nodes import numpy_dtype
from ortcore.graph.types import element_type, raw_size


class WeightReader:
    def __init__(self, external: ExternalData) -> None:
        self._external = external
        self._sparse_bytes = 0

    def dense(self, proto: onnx.TensorProto, raw: Array | None = None) -> Array:
        """`raw` stands for the tensor's `raw_data`, where that was read apart."""
        dtype, shape = element_type(proto.data_type), tuple(proto.dims)
        if dtype == ir.DataType.UNDEFINED or any(size < 0 for size in shape):
            raise InvalidGraph(f"Tensor {proto.name!r} has no type, or a negative size in {shape}.")
        try:
            if dtype == ir.DataType.STRING:
                texts = [text.decode() for text in proto.string_data]
                return np.array(texts, object).reshape(shape)
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                raw = self._external.of(proto)
            elif raw is None and proto.HasField("raw_data"):
                raw = np.frombuffer(proto.raw_data, np.uint8)
            if raw is None:
                return onnx.numpy_helper.to_array(proto)
            if raw.size != (needed := raw_size(proto)):
                raise ValueError(f"it has {raw.size} bytes and needs {needed}")
            return _from_bytes(raw, dtype, shape)
        except (ValueError, OverflowError, MemoryError) as error:
            raise InvalidGraph(
                f"The data of tensor {proto.name!r} does not match its shape {list(shape)} and "
                f"type {dtype.name.lower()}: {error}."
            ) from None

    def sparse(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        name, shape = proto.values.name, tuple(proto.dims)
        self._sparse_bytes += abs(math.prod(shape)) * values.itemsize
        if self._sparse_bytes > limits.MAX_SPARSE_BYTES:
            raise InvalidGraph(
                f"Sparse tensor {name!r} of shape {list(shape)} passes the limit of "
                f"{limits.MAX_SPARSE_BYTES} bytes for a model's sparse tensors made dense."
            )
        try:
            dense = np.full(shape, "", object) if values.dtype == object else None
            dense = np.zeros(shape, values.dtype) if dense is None else dense
            if indices.size and indices.min() < 0:
                raise IndexError("an index is negative")
            if indices.ndim == 2:
                dense[tuple(indices.T)] = values
            else:
                dense.reshape(-1)[indices] = values
        except (ValueError, IndexError, TypeError) as error:
            raise InvalidGraph(f"Sparse tensor {name!r} is malformed: {error}.") from None
        return dense


def _from_bytes(raw: Array, dtype: ir.DataType, shape: tuple[int, ...]) -> Array:
    if dtype.bitwidth < 8:
        packed = onnx.TensorProto(data_type=int(dtype), dims=shape, raw_data=raw.tobytes())
        return onnx.numpy_helper.to_array(packed)
    if dtype == ir.DataType.BOOL:
        return (raw != 0).reshape(shape)
    return raw.view(numpy_dtype(dtype)).reshape(shape)
