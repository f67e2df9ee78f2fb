"""Keeping a model's weights out of the pass, which never reads or folds them."""

import math
import os
from collections.abc import Collection

import onnx
from google.protobuf.message import DecodeError

from ortcore.errors import InvalidProtobuf, NoSuchFile

# Larger initializers decide no shape.
_MAX_CONSTANT = 1024
# Before this IR version every initializer had to be listed as an input.
_OVERRIDABLE_SINCE = 4
_INDEX_TYPES = onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
_RESIZING = "Resize", "Upsample"


def read_model(source: onnx.ModelProto | str | os.PathLike[str] | bytes) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    try:
        if isinstance(source, bytes):
            return onnx.load_from_string(source)
        return onnx.load(os.fspath(source), "protobuf")
    except (OSError, onnx.checker.ValidationError) as error:
        raise NoSuchFile(f"The model cannot be read: {error}") from None
    except DecodeError as error:
        raise InvalidProtobuf(f"The model is not valid ONNX: {error}") from None


class HeldWeights:
    """The initializers that the pass sees as inputs.

    That is all but those which patterns and shapes depend on: small tensors of integers, single
    numbers and Resize's scales. Even those are held if they are `wanted` or external.
    """

    def __init__(self, model: onnx.ModelProto, wanted: Collection[str]) -> None:
        self._model, graph = model, model.graph
        self._wanted = set(wanted)
        declared = {value.name: value.type for value in graph.input}
        overridable = declared if model.ir_version >= _OVERRIDABLE_SINCE else {}
        constant = {sparse.values.name for sparse in graph.sparse_initializer}
        scales = {name for n in graph.node if n.op_type in _RESIZING for name in n.input[1:]}
        self._held: dict[str, onnx.TensorProto] = {}
        for tensor in graph.initializer:
            if tensor.name in overridable and tensor.data_type not in _INDEX_TYPES:
                self._held[tensor.name] = tensor
                continue
            constant.add(tensor.name)
            is_external = tensor.data_location == tensor.EXTERNAL
            most = _MAX_CONSTANT if tensor.data_type in _INDEX_TYPES or tensor.name in scales else 1
            if tensor.name in self._wanted or is_external or math.prod(tensor.dims) > most:
                self._held[tensor.name] = tensor
        self._inputs = [value for value in graph.input if value.name not in constant]
        # The type of each input of the model without these weights.
        self.types = {
            name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for name, tensor in self._held.items()
        } | {value.name: value.type for value in self._inputs}

    def model_without_them(self) -> onnx.ModelProto:
        model, graph = self._model, self._model.graph
        lean = onnx.GraphProto(
            name=graph.name,
            node=graph.node,
            input=[onnx.ValueInfoProto(name=name, type=kind) for name, kind in self.types.items()],
            output=graph.output,
            value_info=graph.value_info,
            initializer=[tensor for tensor in graph.initializer if tensor.name not in self._held],
            sparse_initializer=graph.sparse_initializer,
        )
        return onnx.ModelProto(
            ir_version=model.ir_version,
            opset_import=model.opset_import,
            functions=model.functions,
            graph=lean,
        )

    def put_into(self, result: onnx.ModelProto, used: Collection[str | None]) -> None:
        """Give `result` the model's own inputs and metadata, and the weights that it needs."""
        graph = result.graph
        graph.ClearField("input")
        graph.input.extend(self._inputs)
        ports = {value.name for value in (*graph.input, *graph.output)}
        for name, tensor in self._held.items():
            if name in used or name in self._wanted or name in ports:
                graph.initializer.add().CopyFrom(tensor)
        declared = {output.name: output.type for output in self._model.graph.output}
        for output in graph.output:
            # The declared type has the names of the free sizes.
            kind = declared.get(output.name, output.type)
            if _rank(kind) is not None and _rank(output.type) in (None, _rank(kind)):
                output.type.CopyFrom(kind)
        result.metadata_props.extend(self._model.metadata_props)


def _rank(kind: onnx.TypeProto) -> int | None:
    return len(kind.tensor_type.shape.dim) if kind.tensor_type.HasField("shape") else None
