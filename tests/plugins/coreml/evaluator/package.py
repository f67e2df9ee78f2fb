"""Reading a package's files, and running its main function."""

import json
import re
import struct
from pathlib import Path

import numpy as np

from ortcore_coreml.sdk import coremltools
from tests.plugins.coreml.evaluator.rules import OPERATIONS, Violation, need

_TYPES = {
    "BOOL": "?",
    "FLOAT16": "f2",
    "FLOAT32": "f4",
    "INT32": "i4",
    "UINT32": "u4",
    "STRING": "U",
}
_BLOB = struct.Struct("<IIQQ")
_BLOB_SENTINEL = 0xDEADBEEF


def _tensor_type(declared):
    tensor = declared.tensorType
    name = coremltools().proto.MIL_pb2.DataType.Name(tensor.dataType)
    need(name in _TYPES, f"Core ML has no {name}")
    sizes = [d.constant.size if d.HasField("constant") else None for d in tensor.dimensions]
    need(tensor.rank == len(sizes) <= 5, "a rank must be known, and at most 5")
    return np.dtype(_TYPES[name]), sizes


def _check(name, array, dtype, sizes):
    need(array.dtype == dtype, f"{name} is {array.dtype}, but declared as {dtype}")
    fits = array.ndim == len(sizes) and all(d in (None, s) for d, s in zip(sizes, array.shape))
    need(fits, f"{name} has shape {array.shape}, but is declared as {sizes}")
    need(array.size, f"{name} is empty")


class Package:
    def __init__(self, path):
        manifest = json.loads(Path(path, "Manifest.json").read_text())
        root = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
        self._file = Path(path, "Data", root)
        self.spec = coremltools().proto.Model_pb2.Model.FromString(self._file.read_bytes())
        need(self.spec.WhichOneof("Type") == "mlProgram", "it is not an ML Program")
        self._main = self.spec.mlProgram.functions["main"]
        need(self._main.opset == "CoreML7", "these definitions are those of iOS 17")
        self._block = self._main.block_specializations[self._main.opset]
        self.operations = [op for op in self._block.operations if op.type != "const"]
        self.constants = {
            op.outputs[0].name: self._constant(op.attributes["val"])
            for op in self._block.operations
            if op.type == "const"
        }
        self._check_names()

    def _check_names(self):
        description = self.spec.description
        inputs = [port.name for port in self._main.inputs]
        names = inputs + [port.name for op in self._block.operations for port in op.outputs]
        need(len(set(names)) == len(names), "a name is given twice")
        need(all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in names), "a bad name")
        need(inputs and [port.name for port in description.input] == inputs, "inputs differ")
        need([p.name for p in description.output] == list(self._block.outputs), "outputs differ")
        need(self.ranges() and all(self.ranges().values()), "an input is a scalar")

    def _constant(self, value):
        dtype, sizes = _tensor_type(value.type)
        if value.HasField("blobFileValue"):
            file = self._file.parent / value.blobFileValue.fileName.removeprefix("@model_path/")
            raw = np.asarray(np.memmap(file, np.uint8, "r"))
            sentinel, _, size, start = _BLOB.unpack_from(raw, value.blobFileValue.offset)
            need(sentinel == _BLOB_SENTINEL, "the weights are damaged")
            return raw[start : start + size].view(dtype).reshape(sizes)
        tensor = value.immediateValue.tensor
        kind = tensor.WhichOneof("value")
        values = getattr(tensor, kind).values
        array = np.frombuffer(values, dtype) if kind == "bytes" else np.array(list(values), dtype)
        return array.reshape(sizes)

    def ranges(self):
        """By input: the least and the greatest size of each axis."""
        found = {}
        for port in self.spec.description.input:
            array = port.type.multiArrayType
            flexible = [(r.lowerBound, r.upperBound) for r in array.shapeRange.sizeRanges]
            found[port.name] = flexible or [(size, size) for size in array.shape]
        return found

    def default_shapes(self):
        return {p.name: tuple(p.type.multiArrayType.shape) for p in self.spec.description.input}

    def predict(self, feed):
        ranges = self.ranges()
        need(feed.keys() == ranges.keys(), f"the inputs are {list(ranges)}, not {list(feed)}")
        for port in self._main.inputs:
            array = feed[port.name]
            need(array.dtype in (np.float32, np.int32), "an input must be float32 or int32")
            _check(port.name, array, *_tensor_type(port.type))
            sizes = zip(array.shape, ranges[port.name])
            need(all(a <= size <= b for size, (a, b) in sizes), f"{port.name} is out of its range")
        values = self.constants | feed
        last_use = {name: op for op in self.operations for name in _reads(op)}
        for op in self.operations:
            try:
                self._run(op, values)
            except Violation as error:
                raise Violation(f"{op.type} {op.outputs[0].name}: {error}") from None
            for name in set(_reads(op)).difference(self._block.outputs):
                if last_use[name] is op:
                    del values[name]
        results = {name: values[name] for name in self._block.outputs}
        for name, array in results.items():
            need(array.ndim and array.dtype in (np.float32, np.int32), f"{name} cannot leave")
        return results

    def _run(self, op, values):
        need(op.type in OPERATIONS, "the evaluator lacks this operation")
        arguments, constants = {}, set()
        for parameter, bound in op.inputs.items():
            names = [argument.name for argument in bound.arguments]
            arrays = [
                values[a.name] if a.name else self._constant(a.value) for a in bound.arguments
            ]
            need(all(array.size for array in arrays), f"{parameter} is empty")
            arguments[parameter] = arrays if parameter == "values" else arrays[0]
            if all(not name or name in self.constants for name in names):
                constants.add(parameter)
        if op.type == "conv" and (arguments["dilations"] > 1).any():
            need("weight" in constants, "dilated weights must be constant")
        results = OPERATIONS[op.type](arguments, constants)
        results = results if isinstance(results, list) else [results]
        for port, result in zip(op.outputs, results, strict=True):
            values[port.name] = result = np.asarray(result)
            _check("its result", result, *_tensor_type(port.type))


def _reads(op):
    return [a.name for bound in op.inputs.values() for a in bound.arguments if a.name]
