"""What lowerings may do in one model, decided from its whole graph and its device."""

import functools
import platform
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortcore.plugin import constant
from ortcore_openvino import sdk
from ortcore_openvino.device import Target

# With fewer quantized weights than this, float arithmetic is as fast, and rounds as ONNX does.
MIN_QUANTIZED_WEIGHTS = 2**15

# Sums of two products with such codes cannot saturate 16 bits.
SEVEN_BITS = 127

_STATIC_QUANTIZERS = ("QuantizeLinear", "QLinear", "QGemm")
_BYTE_MATMULS = {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QAttention"}


@dataclass(frozen=True)
class KernelChoices:
    # Assume nothing about NaN and infinities, at a cost in speed.
    nan_safe: bool = True
    # Run statically quantized matrix multiplications and convolutions on integer kernels.
    static_int8: bool = False
    # The greatest code of an input that is quantized at each run, or 0 to leave it in float.
    dynamic_codes: int = 0
    # Every MatMulNBits node allows its input to be quantized.
    quantize_for_compressed: bool = False
    # Float32 MatMul runs on AVX2 kernels, where a fused activation selects a slower one.
    avx2_floats: bool = False
    # Multiplications of 8-bit matrices may use integer kernels, which never saturate here.
    exact_bytes: bool = False
    # OpenVINO rounds every computed tensor to bfloat16, a hidden constant too.
    all_bfloat16: bool = False

    @property
    def uses_integer_kernels(self) -> bool:
        return self.static_int8 or self.exact_bytes or bool(self.dynamic_codes)


def choose(graph: ir.Graph, *, nan_safe: bool, target: Target) -> KernelChoices:
    kinds = {node.op_type for node in graph}
    is_static = is_statically_quantized(graph)
    if nan_safe or not target.is_cpu:
        return KernelChoices(nan_safe, all_bfloat16=target.is_all_bfloat16)
    codes = 0
    if "DynamicMatMul" in kinds and sums_bytes_exactly():
        codes = 255
    elif "DynamicMatMul" in kinds and not is_static:
        # A transformer's rows differ so much that a scale for each makes up for the lost bit.
        is_transformer = bool(kinds & {"Attention", "SelfAttention"})
        codes = SEVEN_BITS if is_transformer or target.asks_for_int8 else 0
    levels = {n.attributes.get_int("accuracy_level") for n in graph if n.op_type == "MatMulNBits"}
    return KernelChoices(
        nan_safe,
        is_static and _quantized_weights(graph) >= MIN_QUANTIZED_WEIGHTS and sums_bytes_exactly(),
        codes,
        levels == {4} and "DequantizeLinear" not in kinds,
        target.is_exact_cpu and is_x86() and not has_avx512(),
        target.is_exact_cpu and bool(kinds & _BYTE_MATMULS) and sums_bytes_exactly(),
        target.is_all_bfloat16,
    )


def is_statically_quantized(graph: ir.Graph) -> bool:
    """If so, one int8 MatMul would move all such nodes to integer kernels, which may saturate."""
    return any(node.op_type.startswith(_STATIC_QUANTIZERS) for node in graph)


def _quantized_weights(graph: ir.Graph) -> int:
    arrays = map(constant, graph.initializers.values())
    return sum(a.size for a in arrays if a is not None and a.dtype in (np.int8, np.uint8))


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def has_avx512() -> bool:
    """OpenVINO lists WINOGRAD for exactly the CPUs with AVX-512."""
    return "WINOGRAD" in sdk.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@functools.cache
def sums_bytes_exactly() -> bool:
    """Without VNNI, the CPU's 8-bit kernels saturate in 16 bits. Trying one is the sure test."""
    ov, size = sdk.openvino(), 64
    steps = ov.opset13
    x = steps.parameter([size, size], np.float32)
    ends = [np.float32(end) for end in (0, 255, 0, 255)]
    codes = steps.convert(np.full((size, size), 127, np.int8), np.float32)
    weights = steps.multiply(codes, np.float32(0.5))
    y = steps.matmul(steps.fake_quantize(x, *ends, 256), weights, False, True)
    model = sdk.core().compile_model(ov.Model([y], [x]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return bool((model(np.full((size, size), 255, np.float32))[0] == 255 * 63.5 * size).all())
