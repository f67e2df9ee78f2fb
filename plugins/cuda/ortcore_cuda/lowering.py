"""Finding each node's kernel, and turning a partition into steps."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Kernel, Refusal, describe, node_error, numpy_dtype, tensor_dtype
from ortcore_cuda import borrowed, operators
from ortcore_cuda.executable import CudaExecutable
from ortcore_cuda.fusion import fuse
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.kernels import C_TYPES
from ortcore_cuda.placement import host_operands, reads_only_a_shape
from ortcore_cuda.planning.trace import Trace
from ortcore_cuda.steps import Step, node_step
from ortcore_numpy.kernels import kernels as numpy_kernels


def find_kernel(node: ir.Node) -> Kernel | Refusal:
    """A kernel of our own if there is one, else one borrowed from the NumPy plugin."""
    own = operators.kernels.find(node)
    found = borrowed.find(node) if isinstance(own, Refusal) else own
    if isinstance(found, Refusal):
        return own if found.code == "operator" else found
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.name:
            dtype = tensor_dtype(value)
            if dtype is None:
                return Refusal(node, "type", f"{value.name!r} is not known to be a tensor")
            if numpy_dtype(dtype) not in C_TYPES:
                return Refusal(node, "type", f"the GPU kernels do not take {dtype.name.lower()}")
    return found


def lower(
    gpu: SessionGpu, graph: ir.Graph, wanted_on_host: Collection[str], *, may_flush: bool
) -> CudaExecutable:
    """With `may_flush`, the user allows denormal numbers to become zero."""
    on_host = {str(value.name) for value in graph.inputs if value.name in wanted_on_host}
    steps: dict[ir.Node, Step] = {}
    planned = set()
    for node in graph:
        variables = [str(v.name) for v in node.inputs if v is not None and v.const_value is None]
        is_arithmetic = node.outputs[0].name in wanted_on_host and on_host.issuperset(variables)
        kernel = numpy_kernels.find(node)
        if isinstance(kernel, Kernel) and (is_arithmetic or reads_only_a_shape(node)):
            steps[node] = node_step(node, _on_host(_bound(kernel, node)))
            on_host.update(filter(None, steps[node].outputs))
            continue
        kernel = find_kernel(node)
        assert isinstance(kernel, Kernel), "the node was claimed"
        is_borrowed = isinstance(operators.kernels.find(node), Refusal)
        known = [str(value.name) for value in host_operands(node)]
        steps[node] = node_step(
            node, _bound(kernel, node), host_inputs=known, is_borrowed=is_borrowed
        )
        if not is_borrowed:
            planned.add(node)
    final: list[Step] = []
    for node, step in fuse(steps, planned).items():
        if step.is_borrowed:
            final += borrowed.exact_steps(node, step, len(final), may_flush=may_flush)
        else:
            final.append(step)
    return CudaExecutable(gpu, graph, final, on_host)


def _bound(kernel: Kernel, node: ir.Node) -> Callable[..., Any]:
    try:
        return kernel.bind(node)
    except Exception as error:
        raise node_error(describe(node), error) from error


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(trace: Trace, *inputs: Any) -> Any:
        result = function(*inputs)
        return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)

    return step
