"""A compiled partition as data, and the executable made from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ortcore.plugin import Executable
from ortcore_native.runtime import threads
from ortcore_native.runtime.conversions import Conversions, ConvertingExecutable
from ortcore_native.runtime.executable import NativeExecutable
from ortcore_native.runtime.image import Image
from ortcore_native.runtime.layout import Header
from ortcore_native.runtime.loader import MachineCode, address_of
from ortcore_native.target import Target


@dataclass(frozen=True)
class CompiledPartition:
    # The CPU that the kernels were compiled for, and the one that `system` was.
    target: Target
    host: Target
    # Its kernels are `MachineCode`.
    image: Image
    # The driver, and the pool's dispatcher and worker.
    system: Sequence[MachineCode]
    # Of the inputs, and of the outputs.
    names: tuple[Sequence[str], Sequence[str]]
    conversions: Conversions
    fusions: Mapping[str, int]


def link(compiled: CompiledPartition, wanted_threads: int, provider: str) -> Executable:
    count = min(wanted_threads or threads.usable_cores(), threads.MAX_THREADS)
    drive, dispatch, work = map(address_of, compiled.system)
    threads.pool.grow(count, work)
    header = {Header.POOL: threads.pool.address, Header.DISPATCH: dispatch, Header.THREADS: count}
    executable = NativeExecutable(
        compiled.image, address_of, drive, header, compiled.names, provider
    )
    executable.notes = [
        f"fused: {count} {what}" for what, count in compiled.fusions.items() if count
    ]
    executable.compiled = compiled
    conversions = compiled.conversions
    return ConvertingExecutable(executable, conversions) if conversions else executable
