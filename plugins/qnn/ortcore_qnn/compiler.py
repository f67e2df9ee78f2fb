"""One session's use of QNN: partitions are loaded from a saved QNN context, or else built."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from ortcore.plugin import (
    Claim,
    Compiled,
    CompileError,
    Context,
    Executable,
    InvalidArgument,
    Refusal,
    code_digest,
    digest,
    load_or_build,
)
from ortcore_qnn.binding.graph import Graph
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.cache import ContextCache
from ortcore_qnn.device import open_backend, vote_for_power, warn_no_effect
from ortcore_qnn.executable import ProfileLog, QnnExecutable
from ortcore_qnn.interface import Interface
from ortcore_qnn.lowering.lower import SessionSetup
from ortcore_qnn.options import QnnOptions
from ortcore_qnn.saved import Loader, is_ours, save

_TUNING = ("vtcm_mb", "htp_graph_finalization_optimization_mode")


class Compiler:
    """The builders are imported at first need, since a compiled model uses none."""

    def __init__(self, options: QnnOptions) -> None:
        self._options = options
        self._backend = open_backend(options)
        self._power = vote_for_power(self._backend, options)
        self._loader = Loader(self._backend)
        self._profile = None
        if options.profiling_level != "off" and options.profiling_file_path:
            path = Path(options.profiling_file_path).expanduser().absolute()
            self._profile = ProfileLog(path, options.profiling_level)
        self._cache: ContextCache | None = None
        self._has_seen_model = False

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterator[Claim | Refusal]:
        if not self._has_seen_model:  # The first graph offered is the model's own.
            self._has_seen_model = True
            self._cache = self._open_cache(graph, context)
        ordinary = []
        for node in free:
            if (compiled := Compiled.of(node)) is None:
                ordinary.append(node)
            elif is_ours(compiled):
                yield Claim(node)
            else:
                yield Refusal(node, "operator", "another provider compiled it")
        if ordinary:
            from ortcore_qnn.claims import claim_nodes

            yield from claim_nodes(self._setup(context), ordinary)

    def compile(self, graph: ir.Graph, context: Context) -> Executable:
        # ONNX Runtime leaves nodes outside its QNN contexts, such as the quantization of inputs.
        return load_or_build(graph, self._loaded, lambda piece: self._built(piece, context))

    def _setup(self, context: Context) -> SessionSetup:
        return SessionSetup(self._backend, context, self._options.offload_graph_io_quantization)

    def _loaded(self, node: ir.Node, compiled: Compiled) -> Executable:
        inputs = list(filter(None, node.inputs))
        if any(value.const_value is not None for value in inputs):
            raise CompileError("one of the context's inputs is a constant", [node])
        try:
            loaded = self._loader.load(compiled, inputs, node.outputs)
        except QnnError as error:
            raise CompileError(str(error), [node]) from None
        for option in _TUNING:
            if getattr(self._options, option):
                warn_no_effect(option, "the model is compiled already")
        return self._executable(loaded, node.outputs, "loaded from an EPContext node")

    def _built(self, graph: ir.Graph, context: Context) -> Executable:
        from ortcore_qnn.building import build_graph

        cache, key = self._cache, digest(graph)
        if cache and (compiled := cache.get(key)):
            try:
                loaded = self._loader.load(compiled, graph.inputs, graph.outputs)
            except QnnError as error:
                cache.complain(str(error))
            else:
                return self._executable(loaded, graph.outputs, f"loaded from {cache.path}")
        built = build_graph(self._setup(context), graph, f"qnn_{key[:16]}", self._options)
        if cache:
            try:
                cache.put(key, save(*built))
            except QnnError as error:
                warn_no_effect("qnn_context_cache_enable", str(error))
        return self._executable(built, graph.outputs)

    def _executable(
        self, built: tuple[Graph, Interface], outputs: Sequence[ir.Value], *notes: str
    ) -> Executable:
        return QnnExecutable(*built, outputs, self._profile, ["floats are float16", *notes])

    def _open_cache(self, graph: ir.Graph, context: Context) -> ContextCache | None:
        options, model = self._options, context.model_path
        if not options.qnn_context_cache_enable:
            return None
        if not (options.qnn_context_cache_path or model):
            reason = "the model has no path, and qnn_context_cache_path is not set"
            warn_no_effect("qnn_context_cache_enable", reason)
            return None
        path = Path(options.qnn_context_cache_path or f"{model}.bin").expanduser().absolute()
        if model and path.resolve() == model.resolve():
            raise InvalidArgument(f"qnn_context_cache_path {str(path)!r} is the model itself.")
        origin = {
            "model": digest(graph),
            "SoC": str(self._backend.soc_model),
            "library build": self._backend.build,
            "build of ortcore": code_digest("ortcore_qnn"),
            "offload_graph_io_quantization": str(options.offload_graph_io_quantization),
            **{option: str(getattr(options, option)) for option in _TUNING},
        }
        return ContextCache(path, origin)

    def close(self) -> None:
        if self._power:
            self._power.close()
