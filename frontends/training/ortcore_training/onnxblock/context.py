"""The model that blocks add their nodes to."""

import contextlib
import contextvars
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import onnx

from ortcore.frontend import Misuse, Unsupported

_OPSET, _IR_VERSION = 21, 10


@dataclass
class ModelAccessor:
    model: onnx.ModelProto


_current = contextvars.ContextVar[ModelAccessor | None]("base model", default=None)


def current_model() -> onnx.ModelProto:
    if (accessor := _current.get()) is None:
        raise Misuse("A block can be called only within `with onnxblock.base(model):`.")
    return accessor.model


@contextlib.contextmanager
def editing(model: onnx.ModelProto) -> Iterator[ModelAccessor]:
    token = _current.set(accessor := ModelAccessor(model))
    try:
        yield accessor
    finally:
        _current.reset(token)


def base(
    model: onnx.ModelProto, model_path: str | None = None
) -> contextlib.AbstractContextManager[ModelAccessor]:
    """Within it, blocks extend a copy of the model. External data lies beside the path."""
    model = copy.deepcopy(model)
    if model_path is not None:
        onnx.load_external_data_for_model(model, os.path.dirname(model_path))
    return editing(model)


def empty_base(
    opset_version: int | None = None,
) -> contextlib.AbstractContextManager[ModelAccessor]:
    """Within it, blocks build a new model."""
    opsets = [onnx.helper.make_opsetid("", opset_version or _OPSET)]
    graph = onnx.GraphProto(name="graph")
    return editing(onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets, graph=graph))


def custom_op_library(custom_op_library_path: str | bytes | os.PathLike[str]) -> NoReturn:
    raise Unsupported(
        f"{os.fsdecode(custom_op_library_path)!r} is built against ONNX Runtime's C interface, "
        "which ortcore does not have. Write the operator with ortcore.custom_op, and pass it to "
        "generate_artifacts as `custom_ops`."
    )
