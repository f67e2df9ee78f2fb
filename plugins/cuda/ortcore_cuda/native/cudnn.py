"""Convolution and pooling through cuDNN: choosing an algorithm, and running it."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ortcore.plugin import Fail, FallbackWarning, warn
from ortcore_cuda.kernels import FLOAT16, FLOAT32, FLOAT64, DType
from ortcore_cuda.memory import CudaMemory
from ortcore_cuda.native.cudnn_api import (
    INTERFACE,
    C,
    Convolution,
    ConvolutionDescription,
    Performance,
    Pooling,
    PoolingDescription,
)
from ortcore_cuda.native.library import INT, SIZE, Handle, Library, LibraryError, RoutineFailed

# The tensors' addresses must be multiples of this.
ALIGNMENT = 16

_PRECOMPUTED = C.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
# Between them, these two take nearly every convolution.
_GENERAL = (_PRECOMPUTED, C.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM)


class Routine(NamedTuple):
    problem: Convolution
    description: ConvolutionDescription
    algorithm: int
    workspace: int
    # It also adds a bias and a residual, and applies ReLU.
    is_fused: bool = False

    @property
    def key(self) -> Hashable:
        return self.problem, self.algorithm, self.is_fused


class Cudnn:
    """One session's use of the library. Callers hold the session's lock.

    `search` is the option cudnn_conv_algo_search, which takes scratch space from `memory`.
    """

    def __init__(self, search: str, max_workspace: int, memory: CudaMemory) -> None:
        self._library = Library(INTERFACE)
        self._search, self._max_workspace, self._memory = search, max_workspace, memory
        self._failed: set[Hashable] = set()
        self._stream: int | None = None
        self._ranked = functools.lru_cache(maxsize=1024)(self._rank)

    @functools.cached_property
    def _handle(self) -> Handle:
        return self._library.create("cudnnCreate", "cudnnDestroy")

    def _use(self, stream: int) -> None:
        if stream != self._stream:
            self._library.call("cudnnSetStream", self._handle, stream)
            self._stream = stream

    def convolution(self, problem: Convolution, stream: int, *, fuse: bool) -> Routine | None:
        """The best routine that has not failed, fused if that is wanted and is as good."""
        try:
            self._use(stream)
            ranked, reason = self._ranked(problem), "no algorithm works"
        except LibraryError as error:
            ranked, reason = [], str(error)
        # With other algorithms the fused call is several kernels, and one of ours does better.
        fuse &= problem.dtype in (FLOAT16, FLOAT32) and problem.groups == 1 and len(problem.x) == 4
        for routine in ranked:
            fused = routine._replace(is_fused=True)
            if fuse and routine.algorithm == _PRECOMPUTED and fused.key not in self._failed:
                return fused
            if routine.key not in self._failed:
                return routine
        warn(
            f"cuDNN cannot compute a {problem.dtype} convolution ({reason}), so a plain, slower "
            "kernel does.",
            FallbackWarning,
        )
        return None

    def _rank(self, problem: Convolution) -> list[Routine]:
        d = ConvolutionDescription(self._library, problem)
        suggested = []
        if self._search != "DEFAULT":
            with contextlib.suppress(LibraryError):
                suggested = self._ask(
                    "cudnnGetConvolutionForwardAlgorithm_v7", (d.x, d.w, d.operation, d.y)
                )
        sized = (self._sized(problem, d, a) for a in dict.fromkeys([*suggested, *_GENERAL]))
        routines = [routine for routine in sized if routine]
        if self._search == "EXHAUSTIVE" and len(routines) > 1:
            # Without the memory to time them, the heuristic's order stands.
            with contextlib.suppress(LibraryError, Fail):
                timed = self._timed(problem, d, max(r.workspace for r in routines))
                routines.sort(key=lambda r: [*timed, r.algorithm].index(r.algorithm))
            self._memory.release_unused()
        return routines

    def _sized(
        self, problem: Convolution, d: ConvolutionDescription, algorithm: int
    ) -> Routine | None:
        size = SIZE()
        try:
            self._library.call(
                "cudnnGetConvolutionForwardWorkspaceSize",
                *(self._handle, d.x, d.w, d.operation, d.y, algorithm, ctypes.byref(size)),
            )
        except LibraryError:
            return None
        return (
            Routine(problem, d, algorithm, size.value)
            if size.value <= self._max_workspace
            else None
        )

    def _timed(self, problem: Convolution, d: ConvolutionDescription, workspace: int) -> list[int]:
        shapes = problem.x, problem.w, problem.y
        x, w, y = (
            self._memory.allocate(math.prod(shape) * problem.dtype.itemsize) for shape in shapes
        )
        scratch = self._memory.allocate(workspace)
        return self._ask(
            "cudnnFindConvolutionForwardAlgorithmEx",
            (d.x, x.ptr, d.w, w.ptr, d.operation, d.y, y.ptr),
            (scratch.ptr, workspace),
        )

    def _ask(
        self, function: str, before: tuple[Any, ...], after: tuple[Any, ...] = ()
    ) -> list[int]:
        """The algorithms that work, best first.

        The math type that comes with each is ignored: ours decides whether TF32 is allowed.
        """
        results, count = (Performance * (2 * C.CUDNN_CONVOLUTION_FWD_ALGO_COUNT))(), INT()
        self._library.call(
            function, self._handle, *before, len(results), ctypes.byref(count), results, *after
        )
        return [result.algo for result in results[: count.value] if not result.status]

    def bind_convolution(
        self, routine: Routine, stream: int, *addresses: int
    ) -> Callable[[], None]:
        """The call, given the addresses of the result, workspace, x, w, bias and residual."""
        y, workspace, x, w, bias, residual = addresses
        d = routine.description
        one, zero = _scalars(routine.problem.dtype)
        common = (one, d.x, x, d.w, w, d.operation, routine.algorithm, workspace, routine.workspace)
        if not routine.is_fused:
            return self._bind(routine.key, stream, "cudnnConvolutionForward", *common, zero, d.y, y)
        added = (one, d.y, residual) if residual else (zero, d.y, y)
        function = "cudnnConvolutionBiasActivationForward"
        return self._bind(
            routine.key, stream, function, *common, *added, d.bias, bias, d.relu, d.y, y
        )

    def pooling(self, problem: Pooling) -> PoolingDescription | None:
        with contextlib.suppress(LibraryError):
            if problem not in self._failed and self._handle:
                return PoolingDescription(self._library, problem)
        return None

    def bind_pooling(
        self, problem: Pooling, d: PoolingDescription, stream: int, y: int, x: int
    ) -> Callable[[], None]:
        one, zero = _scalars(problem.dtype)
        arguments = d.operation, one, d.x, x, zero, d.y, y
        return self._bind(problem, stream, "cudnnPoolingForward", *arguments)

    def _bind(
        self, key: Hashable, stream: int, function: str, *arguments: Any
    ) -> Callable[[], None]:
        def run() -> None:
            try:
                self._use(stream)
                self._library.call(function, self._handle, *arguments)
            except LibraryError as error:
                raise RoutineFailed(error, functools.partial(self._failed.add, key)) from None

        return run

    def close(self) -> None:
        self._ranked.cache_clear()
        vars(self).pop("_handle", None)


def _scalars(dtype: DType) -> tuple[Any, Any]:
    scalar = ctypes.c_double if dtype == FLOAT64 else ctypes.c_float
    return ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
