"""OpenVINO's nodes, as the ports that they output."""

from typing import Any

import ml_dtypes
import numpy as np

from ortcore.plugin import Array
from ortcore_openvino import sdk

OPSET = 15


def constant_port(data: Array) -> Any:
    """A Constant node that shares the array's memory and keeps it alive."""
    shared = data.nbytes > 256
    return sdk.openvino().op.Constant(sdk.shareable(data), shared_memory=shared).output(0)


def create(name: str, ports: list[Any], attributes: dict[str, Any], opset: int = OPSET) -> Any:
    return sdk.node_factory(opset).create(name, ports, attributes).outputs()


def converted(ports: list[Any], name: str) -> list[Any]:
    return [create("Convert", [port], {"destination_type": name})[0] for port in ports]


def narrowed(port: Any, data: Array | None, name: str) -> Any:
    """The port, whose `data` may be known, in a narrower float type."""
    if data is not None and data.size and name == "bf16":
        # OpenVINO does not round constants to the nearest bfloat16, and errs half as much again.
        port = constant_port(data.astype(ml_dtypes.bfloat16).astype(np.float32))
    return converted([port], name)[0]


def is_known_empty(port: Any) -> bool:
    shape = port.get_partial_shape()
    return shape.rank.is_static and 0 in shape.get_max_shape()
