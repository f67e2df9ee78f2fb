"""From LLVM IR to object files, on several threads."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ortcore.plugin import side_by_side
from ortcore_native.target import Target

# Each takes tens of megabytes, and a model seldom has more large kernels.
_MAX_THREADS = 8
_SLOW_CALLS = ("LLVMPY_RunNewModulePassManager", "LLVMPY_TargetMachineEmitToMemory")


class Source(NamedTuple):
    text: str
    target: Target


def object_files(sources: Sequence[Source], threads: int) -> list[bytes]:
    _let_slow_calls_overlap()
    for source in sources:
        _architecture(source.target.triple)  # Registering LLVM's targets is not thread-safe.
    longest_first = sorted(sources, key=lambda source: -len(source.text))
    calls = [functools.partial(object_file, source) for source in longest_first]
    files = dict(zip(longest_first, side_by_side(calls, min(threads, _MAX_THREADS))))
    return [files[source] for source in sources]


def object_file(source: Source) -> bytes:
    with _optimized(source) as (machine, module):
        return machine.emit_object(module)


def assembly(source: Source) -> str:
    with _optimized(source) as (machine, module):
        return machine.emit_assembly(module)


@contextlib.contextmanager
def _optimized(source: Source) -> Iterator[tuple[Any, Any]]:
    """LLVM is thread-safe as long as threads share no context and no target machine."""
    with (
        _own_thread.compiling(),
        llvm.create_context() as context,
        _machine(source.target) as machine,
        llvm.parse_assembly(source.text, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            # Kernels spell out their vectors and unrolling, so LLVM's full pipeline, which takes
            # four times as long as these passes, makes them no faster.
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.run(module, builder)
        yield machine, module


def _machine(target: Target) -> Any:
    return _architecture(target.triple).create_target_machine(
        cpu="x86-64" if target.architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        codemodel="jitdefault",
        jit=True,
    )


@functools.cache
def _architecture(triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


class _OwnThread(threading.local):
    is_compiling = False

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self.is_compiling = True
        try:
            yield
        finally:
            self.is_compiling = False


_own_thread = _OwnThread()


class _LockForOthers:
    """Takes llvmlite's lock, except while this module compiles. Numba's calls still take it."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        if not _own_thread.is_compiling:
            self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        if not _own_thread.is_compiling:
            self._lock.__exit__(*error)


@functools.cache
def _let_slow_calls_overlap() -> None:
    """llvmlite has one lock for all calls, and no public way around it. Should it rename these
    parts, the threads merely take turns."""
    with contextlib.suppress(AttributeError):
        for name in _SLOW_CALLS:
            call = getattr(llvm.ffi.lib, name)
            call._lock = _LockForOthers(call._lock)
