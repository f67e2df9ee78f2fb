"""Turning a partition's nodes into steps."""

from collections.abc import (
    Callable,
    Collection,
)
from typing import Any

import onnx_ir as ir

from ortcore.contract.provider import Context, Refusal
from ortcore.graph.nodes import describe, numpy_dtype, tensor_dtype
from ortcore.kit.kernel_provider import node_error
from ortcore.kit.registry import Kernel, KernelRegistry
from ortcore.kit.tracing.caches import caches_of
from ortcore.kit.tracing.expressions import DType
from ortcore.kit.tracing.fusion import fuse_steps
from ortcore.kit.tracing.operators.blocks import repacks
from ortcore.kit.tracing.placement import host_operands, reads_only_a_shape
from ortcore.kit.tracing.shape_arithmetic import host_function
from ortcore.kit.tracing.steps import Step, node_step


def type_refusal(node: ir.Node, dtypes: Collection[DType]) -> Refusal | None:
    """A refusal, unless all of the node's inputs and outputs are tensors of these types."""
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.name and not repacks(node, value):
            dtype = tensor_dtype(value)
            if dtype is None:
                return Refusal(node, "type", f"{value.name!r} is not known to be a tensor")
            if numpy_dtype(dtype) not in dtypes:
                return Refusal(node, "type", f"the GPU kernels do not take {dtype.name.lower()}")
    return None


def node_steps(
    graph: ir.Graph,
    wanted_on_host: Collection[str],
    context: Context,
    kernels: KernelRegistry,
    eager_kernels: KernelRegistry | None = None,
) -> tuple[dict[ir.Node, Step], set[str]]:
    """The fused steps, each under one of its nodes, and the values that stay on the host.

    A node that `kernels` refuses is an eager step, from `eager_kernels`.
    """
    on_host = {str(value.name) for value in graph.inputs if value.name in wanted_on_host}
    steps: dict[ir.Node, Step] = {}
    planned = set()
    for node in graph:
        variables = [str(v.name) for v in node.inputs if v is not None and v.const_value is None]
        is_arithmetic = node.outputs[0].name in wanted_on_host and on_host.issuperset(variables)
        if is_arithmetic or reads_only_a_shape(node):
            steps[node] = node_step(node, host_function(node, context.simplify.bind(node)))
            on_host.update(filter(None, steps[node].outputs))
            continue
        kernel = kernels.find(node)
        if isinstance(kernel, Kernel):
            planned.add(node)
        elif eager_kernels:
            kernel = eager_kernels.find(node)
        assert isinstance(kernel, Kernel), "the node was claimed"
        known = [str(value.name) for value in host_operands(node)]
        facts = {"host_inputs": known, "is_eager": node not in planned, "caches": caches_of(node)}
        steps[node] = node_step(node, _bound(kernel, node), **facts)
    return fuse_steps(steps, planned), on_host


def _bound(kernel: Kernel, node: ir.Node) -> Callable[..., Any]:
    try:
        return kernel.bind(node)
    except Exception as error:
        raise node_error(describe(node), error) from error
