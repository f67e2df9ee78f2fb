"""Finding or writing a partition's package, and then loading or saving it."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ortcore.plugin import (
    CompileError,
    Context,
    Executable,
    Fail,
    NeedsShapes,
    Saved,
    describe,
    shape_deciding_inputs,
    static_shape,
    warn,
)
from ortcore_coreml.conversion import write_package
from ortcore_coreml.interface import Interface
from ortcore_coreml.options import CoreMLOptions
from ortcore_coreml.running import framework
from ortcore_coreml.running.executable import CoreMLExecutable
from ortcore_coreml.running.store import PackageStore


def compile_partition(graph: ir.Graph, options: CoreMLOptions, context: Context) -> Executable:
    package = interface = None
    notes: list[str] = []
    if options.ModelCacheDirectory:
        store = PackageStore(Path(options.ModelCacheDirectory), graph, options, context)
        try:
            if interface := store.find():
                notes.append(f"loaded from {store.package}")
            interface = interface or _write_to(store, graph, options, context)
            package = store.package
            model = _load_cached(store, interface, options, context, may_be_stale=bool(notes))
            return CoreMLExecutable(model, interface, graph, options, context, notes=notes)
        except OSError as error:
            warn(f"Core ML cannot write to ModelCacheDirectory {str(store.folder)!r}: {error}")
    with contextlib.ExitStack() as cleanup:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="ortcore-", ignore_cleanup_errors=True)
            folder = Path(cleanup.enter_context(scratch))
            if package is None or interface is None:
                _require_shapes_if_better(graph, options)
                package = folder / "model.mlpackage"
                interface = write_package(graph, options, context, package)
            compiled = framework.compile_package(package, folder / "model.mlmodelc")
        except OSError as error:
            raise CompileError(f"its files cannot be written: {error}") from error
        model = framework.load(compiled, interface, options, context)
        # Core ML maps the compiled files, so they must outlive the model.
        files = cleanup.pop_all()
        return CoreMLExecutable(model, interface, graph, options, context, files, notes)


def _write_to(
    store: PackageStore, graph: ir.Graph, options: CoreMLOptions, context: Context
) -> Interface:
    if not _is_fixed(graph) and store.has_fixed_packages():
        raise NeedsShapes("packages were prepared for fixed shapes")
    _require_shapes_if_better(graph, options)
    if reason := store.why_stale():
        warn(f"Core ML is converting a partition again: {reason}.")
    return store.put(lambda path: write_package(graph, options, context, path))


def _load_cached(
    store: PackageStore,
    interface: Interface,
    options: CoreMLOptions,
    context: Context,
    *,
    may_be_stale: bool,
) -> Any:
    try:
        compiled = store.compiled(framework.compile_package)
        return framework.load(compiled, interface, options, context)
    except CompileError:
        if not may_be_stale:
            raise
    # What an earlier build of the system compiled may no longer load.
    compiled = store.compiled(framework.compile_package, afresh=True)
    return framework.load(compiled, interface, options, context)


def _is_fixed(graph: ir.Graph) -> bool:
    return None not in map(static_shape, graph.inputs) and not shape_deciding_inputs(graph)


def _require_shapes_if_better(graph: ir.Graph, options: CoreMLOptions) -> None:
    if shape_deciding_inputs(graph):
        raise NeedsShapes("its shapes depend on the values of its inputs")
    if options.dynamic_shapes == "specialize" and not _is_fixed(graph):
        raise NeedsShapes("dynamic_shapes is 'specialize'")


def save_partition(
    graph: ir.Graph, options: CoreMLOptions, context: Context, folder: Path
) -> Saved:
    store = PackageStore(folder, graph, options, context)
    subject = f"The partition that starts at {describe(graph[0])}"
    try:
        interface = store.put(
            lambda path: write_package(graph, options, context, path), prepared=True
        )
    except CompileError as error:
        is_dynamic = isinstance(error, NeedsShapes) and None in map(static_shape, graph.inputs)
        cure = " Give --shape to fix the sizes." if is_dynamic else ""
        return Saved(notes=[f"{subject} has no package: {str(error).rstrip('.')}.{cure}"])
    except OSError as error:
        raise Fail(f"The package {str(store.package)!r} cannot be written: {error}") from error
    usage = f"On a Mac, set the option ModelCacheDirectory to a copy of {folder}."
    return Saved([store.package], [*_describe(store.package.name, interface), usage])


def _describe(name: str, interface: Interface) -> list[str]:
    notes = [f"In {name}, {shape}." for shape in interface.flexible_inputs()]
    if notes:
        notes.append("--shape fixes sizes; batch_range, size_range and ranges change the ranges.")
    if interface.faults:
        notes.append(f"The results of {name} hold only if {interface.faults_name!r} is all zeros.")
    return notes
