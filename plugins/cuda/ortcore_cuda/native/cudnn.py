"""Convolution through cuDNN: choosing an algorithm, and running it.

Its fused ReLU and its pooling are not used: the first may turn NaN into 0, and the second gives
the lowest finite number for a window of minus infinities.
"""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ortcore.plugin import FallbackWarning, warn
from ortcore_cuda.kernels import FLOAT64
from ortcore_cuda.memory import CudaMemory
from ortcore_cuda.native.cudnn_api import (
    INTERFACE,
    C,
    Convolution,
    ConvolutionDescription,
    Performance,
)
from ortcore_cuda.native.library import INT, SIZE, Handle, Library, NotSupported, RoutineRefused

# The tensors' addresses must be multiples of this.
ALIGNMENT = 16
_MAX_PROBLEMS = 1024

# The direct algorithms, which between them take nearly every convolution. Winograd's algorithm
# and the FFT would carry an outlier or a NaN to outputs outside its window.
_DIRECT = (
    C.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    C.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
)


class Routine(NamedTuple):
    problem: Convolution
    description: ConvolutionDescription
    algorithm: int
    workspace: int


class Cudnn:
    """One session's use of the library. Callers hold the session's lock.

    `search` is the option cudnn_conv_algo_search, which takes scratch space from `memory`.
    """

    def __init__(self, search: str, max_workspace: int, memory: CudaMemory) -> None:
        self._library = Library(INTERFACE)
        self._search, self._max_workspace, self._memory = search, max_workspace, memory
        self._refused: set[tuple[Convolution, int]] = set()
        # Never forgotten: a second timing could choose another algorithm, with other last bits.
        self._timings: dict[Convolution, Sequence[int]] = {}
        self._stream: int | None = None
        self._ranked = functools.lru_cache(maxsize=_MAX_PROBLEMS)(self._rank)

    @functools.cached_property
    def _handle(self) -> Handle:
        return self._library.create("cudnnCreate", "cudnnDestroy")

    def _use(self, stream: int) -> None:
        if stream != self._stream:
            self._library.call("cudnnSetStream", self._handle, stream)
            self._stream = stream

    def convolution(self, problem: Convolution, stream: int) -> Routine | None:
        """The best routine that the library has not turned down."""
        try:
            self._use(stream)
            ranked, reason = self._ranked(problem), "no algorithm works"
        except NotSupported as error:
            ranked, reason = [], str(error)
        for routine in ranked:
            if (problem, routine.algorithm) not in self._refused:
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
            suggested = self._ask(
                "cudnnGetConvolutionForwardAlgorithm_v7", (d.x, d.w, d.operation, d.y)
            )
        sized = (self._sized(problem, d, a) for a in dict.fromkeys([*suggested, *_DIRECT]))
        routines = [routine for routine in sized if routine]
        if self._search == "EXHAUSTIVE" and len(routines) > 1:
            if problem not in self._timings:
                self._timings[problem] = self._timed(problem, d, max(r.workspace for r in routines))
                self._memory.release_unused()
            routines.sort(key=lambda r: [*self._timings[problem], r.algorithm].index(r.algorithm))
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
        except NotSupported:
            return None
        fits = size.value <= self._max_workspace
        return Routine(problem, d, algorithm, size.value) if fits else None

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
        with contextlib.suppress(NotSupported):
            self._library.call(
                function, self._handle, *before, len(results), ctypes.byref(count), results, *after
            )
        return [result.algo for result in results[: count.value] if not result.status]

    def bind(self, routine: Routine, stream: int, *addresses: int) -> Callable[[], None]:
        """The call, given the addresses of the result, workspace, x and w."""
        y, workspace, x, w = addresses
        d = routine.description
        scalar = ctypes.c_double if routine.problem.dtype == FLOAT64 else ctypes.c_float
        arguments = (
            *(ctypes.byref(scalar(1)), d.x, x, d.w, w, d.operation),
            *(routine.algorithm, workspace, routine.workspace, ctypes.byref(scalar(0)), d.y, y),
        )

        def convolve() -> None:
            try:
                self._use(stream)
                self._library.call("cudnnConvolutionForward", self._handle, *arguments)
            except NotSupported as error:
                retire = functools.partial(self._retire, routine, str(error))
                raise RoutineRefused(error, retire) from None

        return convolve

    def _retire(self, routine: Routine, reason: str) -> None:
        self._refused.add((routine.problem, routine.algorithm))
        warn(
            f"cuDNN turned down its algorithm {routine.algorithm} for a {routine.problem.dtype} "
            f"convolution ({reason}), so the next best is used.",
            FallbackWarning,
        )

    def close(self) -> None:
        self._ranked.cache_clear()
        vars(self).pop("_handle", None)
