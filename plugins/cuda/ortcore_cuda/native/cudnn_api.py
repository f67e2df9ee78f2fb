"""cuDNN's fixed-function interface, and descriptors in it. Making those needs no GPU."""

import ctypes
import enum
from typing import NamedTuple

from ortcore.plugin import View
from ortcore_cuda.kernels import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, DType, Ints
from ortcore_cuda.native.library import INT, POINTER, SIZE, Handle, Interface, Library, integers

INTERFACE = Interface(
    "cudnn",
    "cuDNN",
    "cudnnGetErrorString",
    {
        "cudnnCreate": [POINTER],
        "cudnnDestroy": [POINTER],
        "cudnnSetStream": [POINTER, POINTER],
        **{
            f"cudnn{verb}{kind}Descriptor": [POINTER]
            for verb in ("Create", "Destroy")
            for kind in ("Tensor", "Filter", "Convolution")
        },
        "cudnnSetTensorNdDescriptor": [POINTER, INT, INT, POINTER, POINTER],
        "cudnnSetFilterNdDescriptor": [POINTER, INT, INT, INT, POINTER],
        "cudnnSetConvolutionNdDescriptor": [POINTER, INT, POINTER, POINTER, POINTER, INT, INT],
        "cudnnSetConvolutionGroupCount": [POINTER, INT],
        "cudnnSetConvolutionMathType": [POINTER, INT],
        "cudnnGetConvolutionForwardAlgorithm_v7": [*[POINTER] * 5, INT, POINTER, POINTER],
        "cudnnFindConvolutionForwardAlgorithmEx": [*[POINTER] * 8, INT, *[POINTER] * 3, SIZE],
        "cudnnGetConvolutionForwardWorkspaceSize": [*[POINTER] * 5, INT, POINTER],
        "cudnnConvolutionForward": [*[POINTER] * 7, INT, POINTER, SIZE, *[POINTER] * 3],
    },
    # The categories BAD_PARAM and NOT_SUPPORTED.
    range(2000, 4000),
    # INTERNAL_ERROR_HOST_ALLOCATION_FAILED and INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED.
    (4003, 4004),
)


class Constant(enum.IntEnum):
    """As the headers name them."""

    CUDNN_DATA_FLOAT = 0
    CUDNN_DATA_DOUBLE = 1
    CUDNN_DATA_HALF = 2
    CUDNN_DATA_BFLOAT16 = 9
    CUDNN_TENSOR_NCHW = 0
    CUDNN_TENSOR_NHWC = 1
    CUDNN_CROSS_CORRELATION = 1
    CUDNN_DEFAULT_MATH = 0
    CUDNN_TENSOR_OP_MATH = 1
    CUDNN_FMA_MATH = 3
    CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0
    CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1
    CUDNN_CONVOLUTION_FWD_ALGO_COUNT = 8


C = Constant

DATA_TYPES = {
    FLOAT16: C.CUDNN_DATA_HALF,
    BFLOAT16: C.CUDNN_DATA_BFLOAT16,
    FLOAT32: C.CUDNN_DATA_FLOAT,
    FLOAT64: C.CUDNN_DATA_DOUBLE,
}


class Performance(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t"""

    _fields_ = (
        ("algo", INT),
        ("status", INT),
        ("time", ctypes.c_float),
        ("memory", SIZE),
        ("determinism", INT),
        ("mathType", INT),
        ("reserved", INT * 3),
    )


class Convolution(NamedTuple):
    """Packed tensors with two or three spatial axes. Shapes are in NCHW order in any layout."""

    dtype: DType
    channels_last: bool
    x: Ints
    w: Ints
    y: Ints
    pads: Ints
    strides: Ints
    dilations: Ints
    groups: int
    tf32: bool


def _create(library: Library, kind: str) -> Handle:
    return library.create(f"cudnnCreate{kind}Descriptor", f"cudnnDestroy{kind}Descriptor")


def _tensor(library: Library, problem: Convolution, shape: Ints) -> Handle:
    view = (View.channels_last if problem.channels_last else View.packed)(shape, problem.dtype)
    tensor = _create(library, "Tensor")
    layout = len(shape), integers(shape), integers(view.strides)
    library.call("cudnnSetTensorNdDescriptor", tensor, DATA_TYPES[problem.dtype], *layout)
    return tensor


class ConvolutionDescription:
    def __init__(self, library: Library, problem: Convolution) -> None:
        p, call = problem, library.call
        self.x, self.y = _tensor(library, p, p.x), _tensor(library, p, p.y)
        self.w = _create(library, "Filter")
        layout = C.CUDNN_TENSOR_NHWC if p.channels_last else C.CUDNN_TENSOR_NCHW
        call(
            "cudnnSetFilterNdDescriptor",
            self.w,
            DATA_TYPES[p.dtype],
            layout,
            len(p.w),
            integers(p.w),
        )
        self.operation = _create(library, "Convolution")
        call(
            "cudnnSetConvolutionNdDescriptor",
            *(self.operation, len(p.pads), *map(integers, (p.pads, p.strides, p.dilations))),
            C.CUDNN_CROSS_CORRELATION,
            C.CUDNN_DATA_DOUBLE if p.dtype == FLOAT64 else C.CUDNN_DATA_FLOAT,
        )
        call("cudnnSetConvolutionGroupCount", self.operation, p.groups)
        call("cudnnSetConvolutionMathType", self.operation, _math_type(p))


def _math_type(problem: Convolution) -> int:
    if problem.dtype in HALVES:
        return C.CUDNN_TENSOR_OP_MATH
    # cuDNN's default lets float32 run as TF32.
    return (
        C.CUDNN_FMA_MATH if problem.dtype == FLOAT32 and not problem.tf32 else C.CUDNN_DEFAULT_MATH
    )
