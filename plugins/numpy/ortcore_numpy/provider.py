"""The provider: a kernel table, run with floating-point warnings off."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Context,
    Executable,
    KernelProvider,
    Partition,
    RunContext,
    Tape,
    Value,
    constant,
    node_instruction,
)
from ortcore_numpy.kernels import kernels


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
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        with np.errstate(all="ignore"):
            return self._tape(inputs, run)


class NumPyProvider(KernelProvider):
    name = "NumPyExecutionProvider"
    last_resort = True
    fork_safe = True
    kernels = kernels

    def bind(self, node: ir.Node) -> Callable[..., Any]:
        return np.errstate(all="ignore")(self._kernel(node))

    def _kernel(self, node: ir.Node) -> Callable[..., Any]:
        with np.errstate(all="ignore"):
            return _returning_arrays(super().bind(node))

    def compile(self, part: Partition, context: Context) -> Executable:
        graph = part.graph
        tape = Tape(
            [str(value.name) for value in graph.inputs],
            {name: constant(value) for name, value in graph.initializers.items()},
            [node_instruction(node, self._kernel(node), self.name) for node in graph],
            [str(value.name) for value in graph.outputs],
        )
        return NumPyExecutable(tape)
