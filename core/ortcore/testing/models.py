"""Small models for tests."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ortcore.api.options import SessionOptions
from ortcore.api.session import InferenceSession
from ortcore.planning.settings import STRICT_ENTRY


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Any],
    outputs: Sequence[str] | Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    *,
    opset: int = 21,
    domains: Mapping[str, int] | None = None,
) -> onnx.ModelProto:
    """A model whose outputs are by default the last node's, with their types left to inference.

    An input or output is described by an example array, a `(dtype, shape)` pair or a TypeProto.
    """
    if outputs is None:
        outputs = [name for name in nodes[-1].output if name]
    described = outputs if isinstance(outputs, Mapping) else dict.fromkeys(outputs)
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [_value_info(name, description) for name, description in inputs.items()],
        [_value_info(name, description) for name, description in described.items()],
        [onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()],
    )
    opsets = {**{node.domain: 1 for node in nodes}, "": opset, **(domains or {})}
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)


def _value_info(name: str, description: Any) -> onnx.ValueInfoProto:
    if description is None or isinstance(description, onnx.TypeProto):
        return onnx.ValueInfoProto(name=name, type=description)
    if not isinstance(description, tuple):
        description = description.dtype, description.shape
    dtype, shape = description
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, element, shape)


def open_session(
    model: Any, providers: Sequence[Any] | None = None, *, strict: bool = False
) -> InferenceSession:
    options = SessionOptions()
    options.add_session_config_entry(STRICT_ENTRY, str(int(strict)))
    return InferenceSession(model, options, providers)


def run_model(
    model: Any,
    feed: Mapping[str, Any],
    providers: Sequence[Any] | None = None,
    *,
    strict: bool = False,
) -> Sequence[Any]:
    return open_session(model, providers, strict=strict).run(None, feed)
