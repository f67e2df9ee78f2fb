"""From a graph of claimed nodes to an OpenVINO model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    CompileError,
    DeferredFaults,
    Refusal,
    Unsupported,
    constant,
    describe,
    dims,
    element_type,
    inconsistency,
    is_read,
    numpy_dtype,
    shape_operands,
)
from ortcore_openvino import sdk
from ortcore_openvino.building.checks import CLAMP, Remedy, add_alarm, forbid, limit_input, require
from ortcore_openvino.building.magnitudes import HUGE
from ortcore_openvino.building.numbers import intersection
from ortcore_openvino.building.shapes import broadcast, concat, shape_of
from ortcore_openvino.building.tensor import (
    BOOL,
    INT,
    INT_RANGE,
    BuildState,
    Tensor,
    op,
    storage_type,
    type_range,
)
from ortcore_openvino.lowerings import lowerings
from ortcore_openvino.ranges import may_saturate, oversized_constant
from ortcore_openvino.table import INDEX_ARITHMETIC

_ELEMENTWISE = INDEX_ARITHMETIC | {"Clip"}
# These only move the elements of their first operand, and so can move a mask of them too.
_MOVING = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice"}


def build_model(
    graph: ir.Graph,
    state: BuildState,
    narrow_type: Callable[[ir.Node], str | None],
    assumed: Sequence[bool],
    tables: Sequence[ir.Value],
) -> tuple[Any, list[int]]:
    """The OpenVINO model, and the positions of the graph's inputs that it takes.

    Args:
        narrow_type: the type, if not float32, in which a node multiplies matrices or convolves.
        assumed: what the graph's last outputs must be. They are checked, and not returned.
        tables: weights that become the model's last inputs.
    """
    tensors: dict[ir.Value, Tensor] = {}
    faults = DeferredFaults(add_alarm)
    parameters, positions = [], []
    for position, value in enumerate((*graph.inputs, *tables)):
        if is_read(value):
            parameter, tensors[value] = _parameter(value, position, state)
            parameters.append(parameter)
            positions += [position] if value.const_value is None else []

    def tensor(value: ir.Value) -> Tensor:
        if value not in tensors:
            tensors[value] = Tensor(state, data=constant(value))
        return tensors[value]

    for number, node in enumerate(graph):
        state.subject, state.narrow_type = describe(node), narrow_type(node)
        state.nodes, state.faults = [], faults.of(node.outputs[0])
        try:
            tensors.update(_lower(node, [tensor(v) if v else None for v in node.inputs], faults))
        except (Unsupported, RuntimeError) as error:
            raise CompileError(f"{describe(node)}: {sdk.brief(error)}", [node]) from error
        for count, made in enumerate(state.nodes):
            made.set_friendly_name(f"{number}/{count}")

    count = len(graph.outputs) - len(assumed)
    faults.use(*graph.outputs[:count])
    results = [_result(tensor(value), value) for value in graph.outputs[:count]]
    for condition, expected in zip(map(tensor, graph.outputs[count:]), assumed):
        if condition.data is None or condition.data != expected:
            forbid(~condition if expected else condition, "another branch", Remedy.BRANCH)
    if state.alarms:
        results.append(concat([bad for bad, _, _ in state.alarms], 0).port)
    ov = sdk.openvino()
    return ov.Model([ov.op.Result(port) for port in results], parameters), positions


def _parameter(value: ir.Value, position: int, state: BuildState) -> tuple[Any, Tensor]:
    ov, dtype, sizes = sdk.openvino(), element_type(value), dims(value)
    if sizes is None:
        raise CompileError(f"the rank of {value.name!r} is unknown")
    # OpenVINO's compiler divides by a size that it knows to be zero. An empty vector of axes or
    # sizes keeps its length, which decides a rank.
    is_empty_list = sizes == (0,) and all(at in shape_operands(node) for node, at in value.uses())
    shape = ov.PartialShape([0] if is_empty_list else [size or -1 for size in sizes])
    if value.const_value is not None:
        # OpenVINO would allocate a buffer for an input whose size it knew.
        shape[0] = -1
    parameter = ov.op.Parameter(ov.Type(dtype), shape)
    parameter.set_friendly_name(f"input{position}")
    tensor, stored = Tensor(state, parameter.output(0)), storage_type(dtype)
    if is_empty_list:
        return parameter, Tensor(state, data=np.zeros(0, dtype))
    if stored != dtype:
        tensor.dtype = dtype
        tensor = op("Convert", tensor, destination_type="i32" if stored == INT else "f32")
    if value.const_value is not None:
        table = Tensor(state, data=constant(value))
        tensor.dims, tensor.peak, tensor.non_finite = sizes, table.peak, table.non_finite
        return parameter, tensor
    tensor.source = position
    if tensor.is_float:
        tensor.suspects, tensor.peak = frozenset({position}), HUGE
    else:
        tensor.bounds = intersection(type_range(dtype), INT_RANGE)
        if tensor.bounds != type_range(dtype) and may_saturate(value):
            limit_input(state, position, tensor.bounds, CLAMP)
        elif tensor.bounds != type_range(dtype):
            reason = f"{value.name!r} holds an integer past 32 bits, which OpenVINO would narrow"
            limit_input(state, position, tensor.bounds, reason)
    return parameter, tensor


def _lower(
    node: ir.Node, operands: list[Tensor | None], faults: DeferredFaults
) -> dict[ir.Value, Tensor]:
    kernel = lowerings.find(node)
    if isinstance(kernel, Refusal):
        raise Unsupported(kernel.detail)
    if reason := inconsistency(node) or oversized_constant(node):
        raise Unsupported(reason)
    lower = kernel.bind(node)
    kind = None if node.domain else node.op_type
    if kind in _ELEMENTWISE:
        faults.pass_through(node, operands)
    elif kind in _MOVING and (x := operands[0]):
        for mask, fault in faults.of(node.inputs[0]).items():
            faults.of(node.outputs[0])[lower(broadcast(mask, shape_of(x)), *operands[1:])] = fault
        faults.use(*node.inputs[1:])
    elif kind not in ("Shape", "Size"):
        faults.use(*node.inputs)
    results = lower(*operands)
    return {
        value: _in_storage_type(result, numpy_dtype(value.dtype)) if value.dtype else result
        for value, result in zip(node.outputs, results if isinstance(results, tuple) else [results])
        if result is not None and is_read(value)
    }


def _in_storage_type(result: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """A lowering's result in the type that stores `dtype`. Narrow integers must not overflow."""
    if (dtype.kind in "iu" and result.dtype not in (dtype, BOOL)) or dtype.kind == "u":
        bounds = intersection(type_range(dtype), INT_RANGE)
        if bounds != INT_RANGE:
            require(result, bounds, f"a value does not fit {dtype.name}")
    return result.to(storage_type(dtype))


def _result(tensor: Tensor, value: ir.Value) -> Any:
    dtype = element_type(value)
    if dtype == tensor.dtype:
        return tensor.port
    name = sdk.openvino().Type(dtype).get_type_name()
    return op("Convert", tensor, destination_type=name).port
