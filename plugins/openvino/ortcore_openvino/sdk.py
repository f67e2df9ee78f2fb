"""The one place that imports OpenVINO, which happens at first use."""

import functools
import os
from typing import Any

import numpy as np

from ortcore.plugin import Array


@functools.cache
def openvino() -> Any:
    # Without this, the import itself sends a usage event.
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    return openvino


@functools.cache
def core() -> Any:
    return openvino().Core()


@functools.cache
def node_factory(opset: int) -> Any:
    return openvino()._pyopenvino.NodeFactory(f"opset{opset}")


def brief(error: Exception) -> str:
    """An OpenVINO error without the chain of source locations that opens it."""
    lines = [line.strip() for line in str(error).splitlines()]
    useful = [line for line in lines if line and not line.startswith(("Exception from", "Check '"))]
    return " ".join(useful or lines)[-400:]


class _Alias:
    def __init__(self, array: Array) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def shareable(array: Array) -> Array:
    """OpenVINO shares only contiguous arrays marked writable, though it just reads them."""
    flags = array.flags
    if not flags.c_contiguous:
        return array.copy()
    return array if flags.writeable else np.asarray(_Alias(array))
