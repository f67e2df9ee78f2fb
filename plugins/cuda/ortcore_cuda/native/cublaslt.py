"""Matrix multiplication through cuBLASLt.

cuBLASLt is column-major, and a row-major matrix read that way is its transpose. So `left @ right`
is computed as `right' left'`: the library's A is our right operand, and its B our left one.
"""

import ctypes
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ortcore.plugin import FallbackWarning, warn
from ortcore_cuda.kernels import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, DType
from ortcore_cuda.native.library import (
    INT,
    POINTER,
    SIZE,
    Handle,
    Interface,
    Library,
    NotSupported,
    RoutineRefused,
)

_I32, _U32, _I64, _U64 = ctypes.c_int32, ctypes.c_uint32, ctypes.c_int64, ctypes.c_uint64
_SET_ATTRIBUTE = [POINTER, INT, POINTER, SIZE]


class Constant(enum.IntEnum):
    """As the headers name them."""

    CUBLAS_STATUS_ALLOC_FAILED = 3
    CUBLAS_STATUS_INVALID_VALUE = 7
    CUBLAS_STATUS_ARCH_MISMATCH = 8
    CUBLAS_STATUS_NOT_SUPPORTED = 15
    CUDA_R_32F = 0
    CUDA_R_64F = 1
    CUDA_R_16F = 2
    CUDA_R_16BF = 14
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_64F = 70
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUBLASLT_EPILOGUE_BIAS = 4
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


C = Constant

INTERFACE = Interface(
    "cublasLt",
    "cuBLASLt",
    "cublasLtGetStatusName",
    {
        "cublasLtCreate": [POINTER],
        "cublasLtDestroy": [POINTER],
        "cublasLtMatmulDescCreate": [POINTER, INT, INT],
        "cublasLtMatmulDescDestroy": [POINTER],
        "cublasLtMatmulDescSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatrixLayoutCreate": [POINTER, INT, _U64, _U64, _I64],
        "cublasLtMatrixLayoutDestroy": [POINTER],
        "cublasLtMatrixLayoutSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulPreferenceCreate": [POINTER],
        "cublasLtMatmulPreferenceDestroy": [POINTER],
        "cublasLtMatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulAlgoGetHeuristic": [*[POINTER] * 7, INT, POINTER, POINTER],
        "cublasLtMatmul": [*[POINTER] * 14, SIZE, POINTER],
    },
    (C.CUBLAS_STATUS_NOT_SUPPORTED, C.CUBLAS_STATUS_INVALID_VALUE, C.CUBLAS_STATUS_ARCH_MISMATCH),
    (C.CUBLAS_STATUS_ALLOC_FAILED,),
)

DATA_TYPES = {
    FLOAT16: C.CUDA_R_16F,
    BFLOAT16: C.CUDA_R_16BF,
    FLOAT32: C.CUDA_R_32F,
    FLOAT64: C.CUDA_R_64F,
}
# What NVIDIA recommends for Hopper and later.
MAX_WORKSPACE = 32 * 2**20
# Outputs, workspaces and biases are aligned to this.
ALIGNMENT = 256


class Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t"""

    _fields_ = (
        ("algo", _U64 * 8),
        ("workspaceSize", SIZE),
        ("state", INT),
        ("wavesCount", ctypes.c_float),
        ("reserved", INT * 4),
    )


class Operand(NamedTuple):
    """How a matrix lies in memory. `pitch` and `batch_stride` count elements."""

    is_column_major: bool
    pitch: int
    batch_stride: int
    alignment: int


class Problem(NamedTuple):
    """[batch, rows, depth] @ [batch, depth, columns], into a packed row-major result."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    depth: int
    left: Operand
    right: Operand
    has_bias: bool = False
    tf32: bool = False


class Description:
    """A matrix multiplication in the library's terms. Making one needs no GPU."""

    def __init__(self, library: Library, problem: Problem, max_workspace: int) -> None:
        self._library, self._problem = library, problem
        p = problem
        self.operation = self._operation()
        self.a = self._layout(p.right, p.depth, p.columns)
        self.b = self._layout(p.left, p.rows, p.depth)
        result = Operand(False, p.columns, p.rows * p.columns, ALIGNMENT)
        self.d = self._layout(result, p.rows, p.columns)
        self.preference = self._preference(max_workspace, result)

    def _create(self, kind: str, *arguments: int) -> Handle:
        return self._library.create(f"cublasLt{kind}Create", f"cublasLt{kind}Destroy", *arguments)

    def _set(self, kind: str, handle: Handle, attribute: int, value: Any) -> None:
        setter = f"cublasLt{kind}SetAttribute"
        self._library.call(setter, handle, attribute, ctypes.byref(value), ctypes.sizeof(value))

    def _operation(self) -> Handle:
        p = self._problem
        compute, scale = C.CUBLAS_COMPUTE_32F, C.CUDA_R_32F
        if p.dtype == FLOAT64:
            compute, scale = C.CUBLAS_COMPUTE_64F, C.CUDA_R_64F
        elif p.dtype == FLOAT32 and p.tf32:
            compute = C.CUBLAS_COMPUTE_32F_FAST_TF32
        operation = self._create("MatmulDesc", compute, scale)
        put = functools.partial(self._set, "MatmulDesc", operation)
        for attribute, operand in (
            (C.CUBLASLT_MATMUL_DESC_TRANSA, p.right),
            (C.CUBLASLT_MATMUL_DESC_TRANSB, p.left),
        ):
            put(attribute, _I32(C.CUBLAS_OP_T if operand.is_column_major else C.CUBLAS_OP_N))
        if p.has_bias:
            # The other epilogues are inexact: ReLU turns NaN into 0, and GELU approximates tanh.
            put(C.CUBLASLT_MATMUL_DESC_EPILOGUE, _U32(C.CUBLASLT_EPILOGUE_BIAS))
            # The heuristic reads the bias's alignment off this pointer, and never follows it.
            put(C.CUBLASLT_MATMUL_DESC_BIAS_POINTER, POINTER(ALIGNMENT))
        return operation

    def _layout(self, operand: Operand, rows: int, columns: int) -> Handle:
        p = self._problem
        stored = (rows, columns) if operand.is_column_major else (columns, rows)
        layout = self._create("MatrixLayout", DATA_TYPES[p.dtype], *stored, operand.pitch)
        if p.batch > 1:
            put = functools.partial(self._set, "MatrixLayout", layout)
            put(C.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, _I32(p.batch))
            put(C.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, _I64(operand.batch_stride))
        return layout

    def _preference(self, max_workspace: int, result: Operand) -> Handle:
        p = self._problem
        preference = self._create("MatmulPreference")
        put = functools.partial(self._set, "MatmulPreference", preference)
        put(C.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, _U64(max_workspace))
        for attribute, operand in (
            (C.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, p.right),
            (C.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, p.left),
            (C.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result),
            (C.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result),
        ):
            # Every matrix of a batch must be as aligned as is promised here.
            stride = operand.batch_stride * p.dtype.itemsize if p.batch > 1 else 0
            steps = operand.alignment | stride
            put(attribute, _U32(steps & -steps))
        if p.dtype in HALVES:
            # The other schemes add up the parts of a split multiplication in half precision.
            scheme = _U32(C.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
            put(C.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)
        return preference


class Routine(NamedTuple):
    problem: Problem
    description: Description
    choice: Heuristic

    @property
    def workspace(self) -> int:
        return int(self.choice.workspaceSize)


class CublasLt:
    """One session's use of the library. Callers hold the session's lock."""

    def __init__(self, max_workspace: int = MAX_WORKSPACE) -> None:
        self._library = Library(INTERFACE)
        self.max_workspace = max_workspace
        self._refused: set[Problem] = set()
        self._chosen = functools.lru_cache(maxsize=1024)(self._choose)

    @functools.cached_property
    def _handle(self) -> Handle:
        return self._library.create("cublasLtCreate", "cublasLtDestroy")

    def routine(self, problem: Problem) -> Routine | None:
        """The library's best way to compute `problem`, if it has one that works."""
        return None if problem in self._refused else self._chosen(problem)

    def _choose(self, problem: Problem) -> Routine | None:
        choice, count = Heuristic(), INT()
        try:
            d = Description(self._library, problem, self.max_workspace)
            self._library.call(
                "cublasLtMatmulAlgoGetHeuristic",
                *(self._handle, d.operation, d.a, d.b, d.d, d.d, d.preference),
                *(1, ctypes.byref(choice), ctypes.byref(count)),
            )
        except NotSupported as error:
            self._give_up(problem, str(error))
            return None
        if not count.value or choice.state:
            self._give_up(problem, "it has no algorithm")
            return None
        return Routine(problem, d, choice)

    def _give_up(self, problem: Problem, reason: str) -> None:
        self._refused.add(problem)
        task = "add a bias to" if problem.has_bias else "compute"
        other = "another" if problem.has_bias else "a plain, slower"
        warn(
            f"cuBLASLt cannot {task} a {problem.dtype} matrix multiplication ({reason}), so "
            f"{other} kernel does.",
            FallbackWarning,
        )

    def bind(
        self, routine: Routine, alpha: float, stream: int, *addresses: int
    ) -> Callable[[], None]:
        """The call, given the addresses of the result, workspace, left, right and bias."""
        out, workspace, left, right, bias = addresses
        problem, d, choice = routine
        scalar = ctypes.c_double if problem.dtype == FLOAT64 else ctypes.c_float
        arguments = (
            *(self._handle, d.operation, ctypes.byref(scalar(alpha)), right, d.a, left, d.b),
            *(ctypes.byref(scalar(0)), out, d.d, out, d.d),
            *(ctypes.byref(choice), workspace, routine.workspace, stream),
        )
        set_bias = (
            *("cublasLtMatmulDescSetAttribute", d.operation, C.CUBLASLT_MATMUL_DESC_BIAS_POINTER),
            *(ctypes.byref(POINTER(bias)), ctypes.sizeof(POINTER)),
        )
        call: Callable[..., None] = self._library.call

        def multiply() -> None:
            try:
                if bias:
                    call(*set_bias)
                call("cublasLtMatmul", *arguments)
            except NotSupported as error:
                retire = functools.partial(self._give_up, problem, str(error))
                raise RoutineRefused(error, retire) from None

        return multiply

    def close(self) -> None:
        self._chosen.cache_clear()
        vars(self).pop("_handle", None)
