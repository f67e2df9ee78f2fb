"""NativeExecutionProvider."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ortcore.plugin import (
    BlobCache,
    Claim,
    Context,
    Executable,
    InvalidArgument,
    Needs,
    Partition,
    Provider,
    ProviderOptions,
    Refusal,
    side_by_side,
    warn,
)
from ortcore_native import target

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True, kw_only=True)
class NativeOptions(ProviderOptions):
    # A folder for machine code and packed weights, in place of the session's cache.
    cache_dir: str | None = None
    # 0 follows the session, and then the cores that the process may use.
    num_of_threads: int = 0
    # LLVM's name for a CPU to compile for in place of the host's, such as "haswell".
    cpu: str = ""

    def __post_init__(self) -> None:
        if self.num_of_threads < 0:
            raise ValueError("num_of_threads cannot be negative")


class NativeProvider(Provider):
    """Its methods import the compiler, so that a process which never uses it does not load LLVM."""

    name = "NativeExecutionProvider"
    Options = NativeOptions
    needs = Needs.RANKS
    fork_safe = True
    cpu_chain_rank = 5

    def __init__(self, options: NativeOptions) -> None:
        super().__init__(options)
        try:
            self.target = target.chosen(options.cpu)
        except ValueError as error:
            raise InvalidArgument(f"{self.name}: {error}.") from None

    @classmethod
    def unavailable(cls) -> str | None:
        if importlib.util.find_spec("llvmlite") is None:
            return "llvmlite is not installed. It has no recent wheel for Intel Macs."
        return None

    @classmethod
    def details(cls) -> Mapping[str, Any]:
        import llvmlite

        host = target.host()
        return {"version": llvmlite.__version__, "devices": [host.cpu], "features": host.features}

    @classmethod
    def operators(cls) -> Collection[tuple[str, str]]:
        from ortcore_native.pipeline import operators

        return operators()

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        from ortcore_native.system import system_code

        def answers() -> list[Claim | Refusal]:
            from ortcore_native.pipeline import Claimer

            return list(Claimer(self.target).answers(free))

        # The first claim imports every operator, and another core can compile meanwhile.
        work = answers, lambda: system_code(self._cache(context))
        return side_by_side(work, self._threads(context.threads))[0]

    def compile(self, part: Partition, context: Context) -> Executable:
        from ortcore_native.pipeline import compile_partition

        cache = self._cache(context)
        if cache and cache.is_chosen and cache.folder.is_dir() and not cache.is_private:
            warn(f"{self.name} loads no code from {cache.folder}, which others can write to.")
        threads = self._threads(context.threads)
        return self._linked(compile_partition(part.graph, self.target, cache, threads), threads)

    def restore(self, stored: Any, threads: int) -> Executable | None:
        suits = (stored.target, stored.host) == (self.target, target.host())
        return self._linked(stored, self._threads(threads)) if suits else None

    def _linked(self, compiled: Any, threads: int) -> Executable:
        from ortcore_native.runtime.linking import link

        return link(compiled, threads, self.name)

    def _cache(self, context: Context) -> BlobCache | None:
        return BlobCache(self.options.cache_dir) if self.options.cache_dir else context.cache

    def _threads(self, of_session: int) -> int:
        from ortcore_native.runtime.threads import usable_cores

        return self.options.num_of_threads or of_session or usable_cores()
