"""The NumPy plugin's kernels that are also right on CuPy's arrays.

A kernel belongs here if it uses only what CuPy has, checks its own indices (CuPy wraps a bad one
round), and relies on nothing that CuPy leaves undefined, such as converting a float that is out of
range. Each runs ONNX's node cases against the double in the tests.

CuPy compiles its float32 arithmetic to flush denormal numbers to zero, and has no switch for that.
So a kernel that computes with float32 values gets them as float64, converted by our own kernels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Declined, Kernel, Refusal, Step, Trace
from ortcore_cuda.kernels import FLOAT32, FLOAT64
from ortcore_numpy.kernels import kernels as numpy_kernels

# Operators that only copy floats, or compute with integers.
_SAFE_FROM_FLUSHING = frozenset(
    {
        *("Pad", "CenterCropPad", "EyeLike", "OneHot", "ReverseSequence", "Compress"),
        *("DepthToSpace", "SpaceToDepth"),
        *("TensorScatter", "MatMulInteger", "QLinearMatMul"),
    }
)
OPERATORS = _SAFE_FROM_FLUSHING | {
    *("ArgMax", "ArgMin", "CumProd", "CumSum", "Hardmax", "TopK", "NonZero"),
    *("Col2Im", "Resize", "Upsample", "GridSample"),
    *("ConvTranspose", "CausalConvWithState", "LpPool", "GlobalLpPool", "Einsum"),
    *("GroupNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"),
    *("Attention", "LinearAttention", "GeGLU", "SwiGLU", "Shrink"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
}
# Two such scales multiply to a normal float32.
_MIN_SCALE = 2.0**-63


def find(node: ir.Node) -> Kernel | Refusal:
    if node.domain or node.op_type not in OPERATORS:
        return Refusal(node, "operator", f"no kernel for {node.op_type}")
    if any(
        value and value.dtype == ir.DataType.BFLOAT16 for value in (*node.inputs, *node.outputs)
    ):
        return Refusal(node, "type", f"{node.op_type} runs on CuPy, whose bfloat16 has gaps")
    if node.op_type == "LinearAttention" and any(map(_is_float32, node.outputs)):
        return Refusal(node, "type", "its state is float32, whose denormal numbers CuPy flushes")
    return numpy_kernels.find(node)


def exact_steps(node: ir.Node, step: Step, number: int, *, may_flush: bool) -> list[Step]:
    """Steps that give NumPy's answer on CuPy. `number` makes their temporaries' names unique."""
    if may_flush:
        return [step]
    if node.op_type == "QLinearMatMul":
        return [_with(step, functools.partial(_with_normal_scales, step.function))]
    if node.op_type in _SAFE_FROM_FLUSHING or _picks_nearest(node):
        return [step]
    if node.attributes.get_int("softmax_precision") == ir.DataType.FLOAT and any(
        map(_is_float32, node.outputs)
    ):
        step = _with(step, functools.partial(step.function, softmax_precision=ir.DataType.DOUBLE))
    return _in_float64(node, step, number)


def _with(step: Step, function: Callable[..., Any]) -> Step:
    return dataclasses.replace(step, function=function)


def _is_float32(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and value.dtype == ir.DataType.FLOAT


def _picks_nearest(node: ir.Node) -> bool:
    """Nearest-pixel sampling only copies, and float64 would break its ties differently."""
    default = "nearest" if node.op_type in ("Resize", "Upsample") else ""
    return node.attributes.get_string("mode", default) == "nearest"


def _in_float64(node: ir.Node, step: Step, number: int) -> list[Step]:
    def renamed(values: Any) -> dict[str | None, str]:
        chosen = (v.name for v in filter(_is_float32, values) if v.name not in step.host_inputs)
        return {name: f"{name}\0{number}" for name in chosen}

    inputs, outputs = renamed(node.inputs), renamed(node.outputs)
    widen, narrow = (
        functools.partial(Trace.converted, dtype=dtype) for dtype in (FLOAT64, FLOAT32)
    )
    return [
        *(Step(widen, [name], [wide], step.label) for name, wide in inputs.items()),
        dataclasses.replace(
            step,
            inputs=[inputs.get(name, name) for name in step.inputs],
            outputs=[outputs.get(name, name) for name in step.outputs],
        ),
        *(Step(narrow, [wide], [name], step.label) for name, wide in outputs.items()),
    ]


def _with_normal_scales(multiply: Callable[..., Array], *inputs: Any) -> Array:
    """QLinearMatMul, which must combine its scales in float32 to round as the CPU does."""
    for position in (1, 4, 6):
        if (abs(inputs[position].get().astype(np.float64)) < _MIN_SCALE).any():
            raise Declined("a scale is so small that CuPy could flush it to zero")
    return multiply(*inputs)
