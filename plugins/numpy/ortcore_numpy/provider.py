"""The provider: a kernel table, run with floating-point warnings off."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ortcore.plugin import (
    Context,
    Executable,
    KernelProvider,
    Partition,
    ProviderOptions,
    RunContext,
    Value,
)
from ortcore_numpy.threads import blas_threads

if TYPE_CHECKING:
    import onnx_ir as ir

    from ortcore.plugin import KernelRegistry


@dataclass(frozen=True, kw_only=True)
class NumPyOptions(ProviderOptions):
    # Threads for matrix multiplication; 0 follows the session.
    num_of_threads: int = 0

    def __post_init__(self) -> None:
        if self.num_of_threads < 0:
            raise ValueError("num_of_threads cannot be negative")


def _as_value(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_as_value, result))
    if isinstance(result, str):
        return np.array(result, object)
    return np.asarray(result) if isinstance(result, np.generic) else result


def _returning_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy turns a result of rank 0 into a scalar, which is no tensor: turn it back."""

    def kernel(*inputs: Value) -> Any:
        result = function(*inputs)
        return result if type(result) is np.ndarray else _as_value(result)

    return kernel


class NumPyExecutable(Executable):
    """With `threads` at 0, BLAS keeps whatever count the program gave it."""

    def __init__(self, schedule: Executable, threads: int) -> None:
        self._schedule = schedule
        self._threads = threads

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        with np.errstate(all="ignore"):
            if not self._threads:
                return self._schedule(inputs, run)
            with blas_threads.limited_to(self._threads):
                return self._schedule(inputs, run)


class _Kernels:
    """Imports the kernels at their first use: a program may only list the providers."""

    def __get__(self, *_: object) -> KernelRegistry:
        from ortcore_numpy.kernels import kernels

        return kernels


class NumPyProvider(KernelProvider):
    name = "NumPyExecutionProvider"
    Options = NumPyOptions
    last_resort = True
    fork_safe = True
    kernels = _Kernels()

    def bind(self, node: ir.Node) -> Callable[..., Any]:
        with np.errstate(all="ignore"):
            return _returning_arrays(super().bind(node))

    def compile(self, part: Partition, context: Context) -> Executable:
        return NumPyExecutable(super().compile(part, context), self._threads(context))

    def _threads(self, context: Context) -> int:
        # BLAS's workers spin for tens of milliseconds after each call, on the cores that
        # the next provider's own pool needs.
        wanted = self.options.num_of_threads or (1 if context.shares_device else context.threads)
        return min(wanted, os.cpu_count() or wanted)
