"""The `onnx.backend` interface, so that `onnx.backend.test` runs unchanged."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ortcore.api.metadata import NodeArg
from ortcore.api.session import InferenceSession
from ortcore.errors import InvalidArgument
from ortcore.graph.schemas import newest_opsets
from ortcore.planning.discovery import catalog, why_unavailable
from ortcore.planning.selection import CPU


class OrtcoreRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the only input's value."""
        ports = self.session.get_inputs()
        if not _is_feed(inputs, ports):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in ports]
            if len(values) != len(names):
                raise InvalidArgument(f"The model takes the inputs {names}; got {len(values)}.")
            inputs = dict(zip(names, values))
        outputs = self.session.run(None, inputs)
        names = [port.name for port in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*outputs)


class OrtcoreBackend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _providers_for(device) is not None

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str | None = "CPU", **kwargs: Any) -> OrtcoreRep:
        """`model` is a ModelProto, bytes, a path or a session. `providers=` overrides `device`."""
        if isinstance(model, OrtcoreRep):
            return model
        if not isinstance(model, onnx.ModelProto | bytes | str | os.PathLike):
            return OrtcoreRep(model)
        providers = kwargs.get("providers") or _providers_for(device or "CPU")
        if providers is None:
            raise InvalidArgument(f"No available provider runs on device {device!r}.")
        return OrtcoreRep(InferenceSession(model, kwargs.get("sess_options"), providers))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str | None = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        given = (
            inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        )
        feed = {name: np.asarray(value) for name, value in given.items()}
        ports = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = kwargs.pop("opset_version", newest_opsets().get(node.domain, 1))
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, ports, outputs),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, feed, device, **kwargs)


def _is_feed(inputs: Any, ports: Sequence[NodeArg]) -> bool:
    """A dict may also be the value of a model's only input."""
    if not isinstance(inputs, Mapping):
        return False
    takes_one_map = len(ports) == 1 and ports[0].type.startswith("map(")
    return not takes_one_map or isinstance(inputs.get(ports[0].name), Mapping)


def _providers_for(device: str) -> list[Any] | None:
    """A device "KIND" or "KIND:ID" means the provider named KINDExecutionProvider."""
    kind, _, number = device.partition(":")
    name = f"{kind}ExecutionProvider"
    if name == CPU:
        return [CPU]
    provider = catalog().providers.get(name)
    if provider is None or why_unavailable(provider):
        return None
    return [(name, {"device_id": number} if number else {})]


OnnxRuntimeBackend, OnnxRuntimeBackendRep = OrtcoreBackend, OrtcoreRep
is_compatible = OrtcoreBackend.is_compatible
prepare = OrtcoreBackend.prepare
run = run_model = OrtcoreBackend.run_model
run_node = OrtcoreBackend.run_node
supports_device = OrtcoreBackend.supports_device
