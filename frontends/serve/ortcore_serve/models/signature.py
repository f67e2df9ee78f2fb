"""A model's inputs and outputs, as the protocol's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore import errors
from ortcore.frontend import Array, Model, Port, Value, attributes, dtype_of
from ortcore_serve.errors import RequestError, quoted
from ortcore_serve.log import logger
from ortcore_serve.tensors import DATATYPES


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: np.dtype[Any]
    # With -1 for a free size. The protocol cannot say that a rank is unknown, so that is [-1].
    shape: Sequence[int]
    is_optional: bool = False
    # The keys of ZipMap's maps, which are served as the columns of a matrix.
    labels: Sequence[int | str] | None = None

    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": DATATYPES[self.dtype], "shape": self.shape}

    def config(self) -> dict[str, Any]:
        datatype = "STRING" if self.dtype.hasobject else DATATYPES[self.dtype]
        return {"name": self.name, "data_type": f"TYPE_{datatype}", "dims": self.shape}

    def tensor(self, value: Value) -> Array:
        if self.labels is None:
            return value
        rows = [[row[label] for label in self.labels] for row in value]
        return np.array(rows, self.dtype).reshape(len(rows), len(self.labels))


class Signature:
    def __init__(self, model: Model) -> None:
        self.inputs: dict[str, TensorSpec] = {}
        for port in model.inputs:
            is_optional = port.type.startswith("optional(")
            kind = port.type.removeprefix("optional(")[:-1] if is_optional else port.type
            if spec := _spec(port, kind, is_optional=is_optional):
                self.inputs[port.name] = spec
            elif not is_optional:
                raise errors.NotImplemented(f"{_cannot_carry('input', port)}.")
        self.outputs: dict[str, TensorSpec] = {}
        for port, value in zip(model.outputs, model.graph.outputs):
            if spec := _spec(port, port.type) or _zip_map_spec(port, value):
                self.outputs[port.name] = spec
            else:
                logger.warning("%s, so it is left out.", _cannot_carry("output", port))
        if not self.outputs:
            raise errors.NotImplemented("The protocol can carry none of the model's outputs.")

    def check(self, feed: Mapping[str, Array], wanted: Mapping[str, int]) -> None:
        """Checks names and types. The session checks shapes."""
        for name, array in feed.items():
            if (spec := self.inputs.get(name)) is None:
                raise _unknown("input", name, self.inputs)
            if array.dtype != spec.dtype:
                raise RequestError(
                    f"Input {name!r} is {DATATYPES[array.dtype]}, "
                    f"but the model takes {DATATYPES[spec.dtype]}."
                )
        if len(feed) < len(self.inputs):
            required = (name for name, spec in self.inputs.items() if not spec.is_optional)
            if missing := [name for name in required if name not in feed]:
                raise RequestError(f"The request lacks the inputs {missing}.")
        for name, classes in wanted.items():
            if name not in self.outputs:
                raise _unknown("output", name, self.outputs)
            if classes and self.outputs[name].dtype.hasobject:
                raise RequestError(f"Output {name!r} holds strings, which cannot be classified.")


def _spec(port: Port, kind: str, *, is_optional: bool = False) -> TensorSpec | None:
    dtype = dtype_of(kind)
    if dtype is None or dtype not in DATATYPES:
        return None
    sizes = [None] if port.sizes is None else port.sizes
    return TensorSpec(port.name, dtype, [-1 if n is None else n for n in sizes], is_optional)


def _zip_map_spec(port: Port, value: ir.Value) -> TensorSpec | None:
    node = value.producer()
    while node and node.op_type == "Identity" and node.inputs[0]:
        node = node.inputs[0].producer()
    if node is None or (node.domain, node.op_type) != ("ai.onnx.ml", "ZipMap"):
        return None
    given = attributes(node)
    labels = given.get("classlabels_int64s") or given["classlabels_strings"]
    return TensorSpec(port.name, np.dtype(np.float32), [-1, len(labels)], labels=labels)


def _cannot_carry(side: str, port: Port) -> str:
    return f"The protocol has no type for the {side} {port.name!r}, {port.type or 'untyped'}"


def _unknown(side: str, name: str, known: Mapping[str, TensorSpec]) -> RequestError:
    return RequestError(f"The model has no {side} {quoted(name)}. Its {side}s are {list(known)}.")
