"""Constants: read-only arrays as graph values."""

import numpy as np
import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.graph.types import shape_of


def as_tensor(array: Array) -> ir.Tensor:  # type: ignore[type-arg]
    """Wrap `array`, which is copied only if it is not contiguous and aligned."""
    flags = array.flags
    array = array.view() if flags.c_contiguous and flags.aligned else np.array(array, order="C")
    array.flags.writeable = False
    return ir.Tensor(array, ir.DataType.STRING if array.dtype == object else None)


def constant_value(name: str, array: Array) -> ir.Value:
    tensor = as_tensor(array)
    kind = ir.TensorType(tensor.dtype)
    return ir.Value(name=name, type=kind, shape=shape_of(array.shape), const_value=tensor)


def add_constant(graph: ir.Graph, array: Array) -> ir.Value:
    """Add an initializer to a graph that the caller owns."""
    number = len(graph.initializers)
    while (name := f"ortcore::constant_{number}") in graph.initializers:
        number += 1
    value = graph.initializers[name] = constant_value(name, np.asarray(array))
    return value


def release_weights(graph: ir.Graph) -> None:
    """Free the weights of a graph that is no longer needed, without waiting for the collector."""
    for value in graph.initializers.values():
        value.const_value = None
