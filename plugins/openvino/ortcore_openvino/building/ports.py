"""Making OpenVINO nodes. A port is one output of a node."""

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


def opaque(port: Any) -> Any:
    """A constant that OpenVINO computes once at load, and that none of its passes takes for one.

    Given a plain constant they regroup the arithmetic around it, read it along the wrong axis, or
    take its neighbours for an operator that they only resemble. No option turns them off, but
    they cannot evaluate a Roll, even by no places.
    """
    zero = constant_port(np.zeros((), np.int32))
    if len(port.get_partial_shape()):
        return create("Roll", [port, zero, zero], {})[0]
    (vector,) = create("Unsqueeze", [port, zero], {})
    return create("Squeeze", [opaque(vector), zero], {}, opset=13)[0]


def opaque_floats(data: Array) -> Any:
    """OpenVINO flushes the subnormal numbers of constants to zero, but not those it computes."""
    is_subnormal = (data != 0) & (np.abs(data) < np.finfo(np.float32).smallest_normal)
    if not is_subnormal.any():
        return opaque(constant_port(data))
    factor = np.where(is_subnormal, np.float32(2**-24), np.float32(1))
    ports = [opaque(constant_port(np.asarray(part))) for part in (data / factor, factor)]
    return create("Multiply", ports, {"auto_broadcast": "numpy"})[0]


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
