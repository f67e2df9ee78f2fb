"""From a partition to an executable: rewrite, lower, assemble, compile and load."""

import functools

import onnx_ir as ir

import ortcore_native.operators  # noqa: F401  It fills the registry.
from ortcore.plugin import BlobCache, Executable
from ortcore_native.claims import Claimer
from ortcore_native.compiler import Kernel, address_of
from ortcore_native.kernels import driver, pool
from ortcore_native.lowering.assembler import assemble
from ortcore_native.lowering.graph import lower_partition
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FUSED, registry
from ortcore_native.rewrites import rewrite
from ortcore_native.runtime import threads
from ortcore_native.runtime.conversions import ConvertingExecutable
from ortcore_native.runtime.executable import NativeExecutable
from ortcore_native.runtime.layout import Header
from ortcore_native.target import Target, host

__all__ = ["Claimer", "compile_partition", "executable_of", "lowered", "operators"]


def operators() -> set[tuple[str, str]]:
    return {("", "If"), *((k.domain, k.op_type) for k in registry if k.domain != FUSED)}


def lowered(graph: ir.Graph, target: Target) -> Program:
    p = Program(target)
    p.fused.update(rewrite(graph))
    lower_partition(p, graph)
    return p


def compile_partition(
    graph: ir.Graph, target: Target, wanted_threads: int, cache: BlobCache | None, provider: str
) -> Executable:
    names = [str(v.name) for v in graph.inputs], [str(v.name) for v in graph.outputs]
    return executable_of(lowered(graph, target), names, wanted_threads, cache, provider)


def executable_of(
    p: Program,
    names: tuple[list[str], list[str]],
    wanted_threads: int = 0,
    cache: BlobCache | None = None,
    provider: str = "",
) -> Executable:
    # No buffer of the caller's can take an output that Python finishes.
    for position in (*p.conversions.string_outputs, *p.conversions.map_outputs):
        names[1][position] = ""
    count = min(wanted_threads or threads.usable_cores(), threads.MAX_THREADS)
    # The pool's code is the host's own, since all sessions share it.
    drive, dispatch, work = (
        address_of(Kernel(function), host(), cache)
        for function in (driver.drive, pool.dispatch, pool.work)
    )
    threads.pool.grow(count, work)
    header = {Header.POOL: threads.pool.address, Header.DISPATCH: dispatch, Header.THREADS: count}
    link = functools.partial(address_of, target=p.target, cache=cache)
    executable = NativeExecutable(assemble(p), link, drive, header, names, provider)
    executable.notes = [f"fused: {count} {what}" for what, count in p.fused.items() if count]
    return ConvertingExecutable(executable, p.conversions) if p.conversions else executable
