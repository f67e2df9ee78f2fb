"""The table of lowerings: what this provider claims, and how it builds each operator.

A lowering takes a node's inputs as `Tensor`s and its attributes as keywords.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

from ortcore.plugin import KernelRegistry, constant, dims, input_at, is_read

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[ir.Node], str | None]

MICROSOFT = "com.microsoft"
# The domain of the nodes that rewrites make.
FUSED = "ortcore.openvino"

_T = ir.DataType
FLOATS = frozenset({_T.FLOAT, _T.FLOAT16})
BYTES = frozenset({_T.INT8, _T.UINT8})
SIGNED = frozenset({_T.INT8, _T.INT16, _T.INT32, _T.INT64})
INTEGERS = SIGNED | {_T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64}
NUMBERS = FLOATS | INTEGERS
TENSORS = NUMBERS | {_T.BOOL}
# Only as weights, which DequantizeLinear and the like unpack.
NIBBLES = frozenset({_T.INT4, _T.UINT4})

RECURRENT = ("RNN", "GRU", "LSTM")
# The elementwise operators that models apply to sizes, indices and masks.
INDEX_ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Abs", "Cast", "Where"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"}
)

lowerings = KernelRegistry({"": 29, MICROSOFT: 1, FUSED: 1})
_constant_operands: dict[tuple[str, str], tuple[int, ...]] = {}


def lowers(
    *op_types: str, domain: str = "", constants: tuple[int, ...] = (), **details: Any
) -> Callable[[Function], Function]:
    """As `KernelRegistry.register`. `constants` are inputs whose values must be known to build."""
    if constants:
        _constant_operands.update({(domain, op_type): constants for op_type in op_types})
    return lowerings.register(*op_types, domain=domain, **details)


def constant_operands(node: ir.Node) -> list[ir.Value]:
    positions = _constant_operands.get((node.domain, node.op_type), ())
    return [value for at in positions if (value := input_at(node, at)) is not None]


def all_of(*checks: Check) -> Check:
    return lambda node: next(filter(None, (check(node) for check in checks)), None)


def only(**allowed: tuple[Any, ...]) -> Check:
    """Refuses attributes that are set to anything but these values."""

    def check(node: ir.Node) -> str | None:
        for name, values in allowed.items():
            if name in node.attributes and (value := node.attributes[name].value) not in values:
                return f"OpenVINO is not used for {node.op_type} with {name}={value!r}"
        return None

    return check


def without(*, inputs: tuple[int, ...] = (), outputs: tuple[int, ...] = ()) -> Check:
    """Refuses nodes that have these optional inputs, or whose optional outputs are read."""

    def check(node: ir.Node) -> str | None:
        for position in inputs:
            if input_at(node, position) is not None:
                return f"OpenVINO is not used for {node.op_type} with input {position}"
        for position in outputs:
            if is_output_read(node, position):
                return f"OpenVINO is not used for {node.op_type} with output {position}"
        return None

    return check


def weights_at(*positions: int) -> Check:
    """Refuses nodes on which these inputs, if given, are not constant."""

    def check(node: ir.Node) -> str | None:
        for position in positions:
            if (value := input_at(node, position)) is not None and constant(value) is None:
                return f"input {position} of {node.op_type} is not constant"
        return None

    return check


def ranks(low: int, high: int = 8, position: int = 0) -> Check:
    def check(node: ir.Node) -> str | None:
        sizes = dims(input_at(node, position))
        if sizes is not None and not low <= len(sizes) <= high:
            return f"OpenVINO's {node.op_type} takes ranks {low} to {high}, not {len(sizes)}"
        return None

    return check


def result_in(types: frozenset[ir.DataType]) -> Check:
    def check(node: ir.Node) -> str | None:
        dtype = node.outputs[0].dtype
        return None if dtype in types else f"OpenVINO does not convert exactly to {dtype}"

    return check


def is_output_read(node: ir.Node, position: int) -> bool:
    outputs = node.outputs[position : position + 1]
    return any(map(is_read, outputs))
