"""From a partition to a .mlpackage."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    CompileError,
    Context,
    NeedsShapes,
    Unsupported,
    describe,
    is_read,
    shape_deciding_inputs,
    static_shape,
)
from ortcore_coreml import fitting, sdk
from ortcore_coreml.interface import Input, Interface, Output, port_names
from ortcore_coreml.lowering import Lowering, building, onnx_type, port_type
from ortcore_coreml.mil import guards
from ortcore_coreml.mil.tensor import INT, INT_RANGE, Dynamic, Tensor, build_state
from ortcore_coreml.options import CoreMLOptions, Range

# The default passes match constants loosely and replace divisions, and Core ML
# optimises a program anyway when it loads it. A pass that is left out here is also left out of
# the back end's pipeline, where one would merge constants that are only close.
_PASSES = ("common::const_elimination", "common::dead_code_elimination")


def ranges_of(value: ir.Value, options: CoreMLOptions) -> list[Range]:
    if value.shape is None:
        raise NeedsShapes(f"the rank of {value.name!r} must be known")
    return [
        (size, size) if isinstance(size, int) else options.range_of(axis, size.value)
        for axis, size in enumerate(value.shape.dims)
    ]


# The lock is held throughout: the end of another conversion would reset the names of symbols.
@sdk.exclusive()
def write_package(
    graph: ir.Graph, options: CoreMLOptions, context: Context, path: Path
) -> Interface:
    """Raises `NeedsShapes` if the graph can be built only for the shapes of a call."""
    fed = list(filter(is_read, graph.inputs))
    ranges = {str(value.name): ranges_of(value, options) for value in fed}
    *names, faults_name = port_names([str(v.name) for v in (*fed, *graph.outputs)] + ["faults"])
    inputs = dict(zip(names, fed))
    defaults = _default_shapes(graph, ranges, context)
    try:
        with building(inputs, options, context) as (function, lowering):
            _lower_nodes(graph, lowering)
            results = dict(zip(names[len(fed) :], map(lowering.to_port, graph.outputs)))
            outputs = [
                Output(name, str(value.name), not lowering.tensor(value).rank)
                for name, value in zip(results, graph.outputs)
            ]
            if faults := [fault for _, fault in build_state().alarms]:
                results[faults_name] = guards.verdicts()
            _finish(function, results)
            ports = [
                _input(name, value, position, ranges[str(value.name)])
                for position, (name, value) in enumerate(inputs.items())
            ]
    except Unsupported as error:
        raise CompileError(str(error)) from error
    _convert(function, ports, defaults, path)
    return Interface(ports, outputs, faults, faults_name)


def _default_shapes(
    graph: ir.Graph, ranges: dict[str, list[Range]], context: Context
) -> fitting.Shapes:
    if not shape_deciding_inputs(graph):
        if None in map(static_shape, graph.inputs):
            return fitting.default_shapes(graph, ranges, context)
        if unknown := fitting.data_dependent(graph):
            raise CompileError("the shape of its result depends on the data", unknown)
    return {name: [low for low, _ in axes] for name, axes in ranges.items()}


def _lower_nodes(graph: ir.Graph, lowering: Lowering) -> None:
    for node in graph:
        build_state().subject = describe(node)
        try:
            lowering.lower(node)
        except Unsupported as error:
            kind = NeedsShapes if isinstance(error, Dynamic) else CompileError
            raise kind(f"for {describe(node)}, {error}", [node]) from error


def _finish(function: Any, results: dict[str, Tensor]) -> None:
    """The operations get plain numbers for names, so that none clashes with a port's."""
    variables = [tensor.var for tensor in results.values()]
    for number, operation in enumerate(function.operations):
        operation.name = f"_{number}"
        for position, variable in enumerate(operation.outputs):
            variable.name = f"_{number}_{position}"
    identity = sdk.mil().Builder.identity
    function.set_outputs([identity(x=x, name=name) for name, x in zip(results, variables)])


def _input(name: str, value: ir.Value, position: int, ranges: list[Range]) -> Input:
    limits = list(build_state().limits.get(position, ()))
    if port_type(value) == INT and not np.can_cast(onnx_type(value), INT):
        limits.append((*INT_RANGE, f"{value.name!r} holds an integer beyond Core ML's 32 bits"))
    return Input(name, str(value.name), port_type(value).name, ranges, limits)


def _convert(function: Any, ports: Sequence[Input], defaults: fitting.Shapes, path: Path) -> None:
    ct = sdk.coremltools()
    inputs = [_tensor_type(port, defaults[port.onnx_name]) for port in ports]
    program = sdk.mil().Program()
    program.add_function("main", function)
    try:
        model = ct.convert(
            program,
            inputs=inputs,
            convert_to="mlprogram",
            minimum_deployment_target=sdk.target(),
            # The builders chose the types already, and the default would halve them.
            compute_precision=ct.precision.FLOAT32,
            pass_pipeline=ct.PassPipeline(list(_PASSES), "ortcore"),
            skip_model_load=True,
        )
    except (ValueError, RuntimeError) as error:  # Its refusals. Any other error is a bug.
        raise CompileError(f"coremltools cannot convert it: {sdk.brief(error)}") from error
    # Moved, not saved: the temporary package would otherwise stay until the process ends.
    shutil.move(model.package_path, path)


def _tensor_type(port: Input, default: Sequence[int]) -> Any:
    """Without a range, coremltools would give a symbolic axis the sizes 1 and 2."""
    ct = sdk.coremltools()
    axes = [a if a == b else ct.RangeDim(a, b, size) for (a, b), size in zip(port.ranges, default)]
    return ct.TensorType(port.name, axes or [1], np.dtype(port.dtype).type)
