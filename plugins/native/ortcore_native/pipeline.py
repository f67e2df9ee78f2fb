"""From a partition to an executable: rewrite, lower, assemble, compile and load."""

import functools
from dataclasses import replace

import onnx_ir as ir

import ortcore_native.operators  # noqa: F401  It fills the registry.
from ortcore.plugin import BlobCache, Executable, side_by_side
from ortcore_native.claims import Claimer
from ortcore_native.compiler import machine_code
from ortcore_native.lowering import updates
from ortcore_native.lowering.assembler import assemble, packed_constants
from ortcore_native.lowering.graph import lower_partition
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FUSED, registry
from ortcore_native.rewrites import rewrite, text
from ortcore_native.runtime.linking import CompiledPartition, link
from ortcore_native.system import system_code
from ortcore_native.target import Target, host

__all__ = ["Claimer", "compile_partition", "executable_of", "lowered", "operators"]


def operators() -> set[tuple[str, str]]:
    lowered_alone = {(k.domain, k.op_type) for k in registry if k.domain != FUSED}
    return {("", "If"), ("", "Loop"), *text.OPERATORS, *lowered_alone}


def lowered(graph: ir.Graph, target: Target) -> Program:
    p = Program(target)
    p.fused.update(rewrite(graph))
    lower_partition(p, graph)
    updates.allow_overwriting(p)
    updates.share_passes(p)
    return p


def compile_partition(
    graph: ir.Graph, target: Target, cache: BlobCache | None, threads: int
) -> CompiledPartition:
    names = [str(v.name) for v in graph.inputs], [str(v.name) for v in graph.outputs]
    return compiled(lowered(graph, target), names, cache, threads)


def compiled(
    p: Program, names: tuple[list[str], list[str]], cache: BlobCache | None = None, threads: int = 1
) -> CompiledPartition:
    # No buffer of the caller's can take an output that Python finishes.
    for position in (*p.conversions.string_outputs, *p.conversions.map_outputs):
        names[1][position] = ""
    image = assemble(p)
    wanted = [(kernel, p.target) for kernel in image.kernels.values()]
    work = (
        functools.partial(packed_constants, image),
        lambda: (machine_code(wanted, cache, threads), system_code(cache)),
    )
    constants, (kernels, system) = side_by_side(work, threads)
    image = replace(image, kernels=dict(zip(image.kernels, kernels)), constants=constants)
    return CompiledPartition(p.target, host(), image, system, names, p.conversions, dict(p.fused))


def executable_of(p: Program, names: tuple[list[str], list[str]], threads: int = 0) -> Executable:
    """For a program that was written by hand."""
    return link(compiled(p, names), threads, "")
