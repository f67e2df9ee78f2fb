"""Finding each node's kernel, and turning a partition into steps."""

from collections.abc import Collection

import onnx_ir as ir

from ortcore.plugin import Context, Kernel, Refusal, Step, node_steps, type_refusal
from ortcore_cuda import borrowed, operators
from ortcore_cuda.executable import CudaExecutable
from ortcore_cuda.gpu import SessionGpu
from ortcore_cuda.kernels import C_TYPES
from ortcore_numpy.kernels import kernels as numpy_kernels


def find_kernel(node: ir.Node) -> Kernel | Refusal:
    """A kernel of our own if there is one, else one borrowed from the NumPy plugin."""
    own = operators.kernels.find(node)
    found = borrowed.find(node) if isinstance(own, Refusal) else own
    if isinstance(found, Refusal):
        return own if found.code == "operator" else found
    return type_refusal(node, C_TYPES) or found


def lower(
    gpu: SessionGpu, graph: ir.Graph, wanted_on_host: Collection[str], context: Context
) -> CudaExecutable:
    may_flush = context.config.get("session.set_denormal_as_zero") == "1"
    steps, on_host = node_steps(graph, wanted_on_host, context, operators.kernels, numpy_kernels)
    final: list[Step] = []
    for node, step in steps.items():
        if step.is_eager:
            final += borrowed.exact_steps(node, step, len(final), may_flush=may_flush)
        else:
            final.append(step)
    return CudaExecutable(gpu, graph, final, on_host)
