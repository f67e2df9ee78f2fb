"""From a graph to a compiled network, through the cache if there is one."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    BlobCache,
    CompileError,
    Context,
    cache_key,
    constant,
    digest,
    extract,
    static_shape,
)
from ortcore_openvino import sdk
from ortcore_openvino.claims import needs_expanding
from ortcore_openvino.device import Target
from ortcore_openvino.network.build import build_network
from ortcore_openvino.network.checks import Checks
from ortcore_openvino.network.choices import choose
from ortcore_openvino.rewrites import rewrite
from ortcore_openvino.running.compiled import (
    FORMAT_VERSION,
    CompiledNetwork,
    Manifest,
    import_blob,
    read_manifest,
)
from ortcore_openvino.steering import Steered

CACHE_ENTRY = "session.cache_dir"

# What any compiled model takes, and what each of its nodes does.
_BASE_BYTES, _NODE_BYTES = 2**20, 2**14


class Compiler:
    """Compiles one graph, for any shapes or for given ones."""

    def __init__(self, steered: Steered, target: Target, context: Context) -> None:
        self.graph, self._assumed = steered.graph, steered.assumed
        self._target, self._context = target, context
        folder = target.options.cache_dir or context.config.get(CACHE_ENTRY)
        self._cache = BlobCache(folder) if folder else None
        self._identity = self._identify() if folder else None

    def _identify(self) -> str:
        options = dataclasses.asdict(self._target.options)
        del options["cache_dir"]
        return cache_key(
            *(FORMAT_VERSION, version("ortcore"), digest(self.graph), self._assumed, options),
            *(self._target.identity(), self._target.properties(self._context, {})),
        )

    def compile(
        self, *, careful: bool, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> CompiledNetwork:
        if self._cache is None:
            return self._build(careful, shapes)
        key = cache_key(self._identity, careful, shapes)
        try:
            if (data := self._cache.get(key)) is not None:
                return load(data, self._target, self._context)
        except (ValueError, RuntimeError) as error:
            self._context.log.info("OpenVINO could not use a cached model: %s", error)
        compiled = self._build(careful, shapes)
        try:
            self._cache.put(key, compiled.to_bytes())
        except RuntimeError as error:
            self._context.log.warning("OpenVINO could not export a model: %s", sdk.brief(error))
        return compiled

    def _build(self, careful: bool, shapes: Mapping[str, Sequence[int]] | None) -> CompiledNetwork:
        target, graph = self._target, self._own_copy(shapes)
        winograd = shapes is not None and target.is_cpu and target.is_exact
        notes = rewrite(graph, target.options, careful=careful, winograd=winograd)
        checks = Checks(choose(graph, careful=careful, is_cpu=target.is_cpu))
        try:
            network = build_network(graph, checks, self._keeps_float32, self._assumed)
            properties = target.properties(self._context, checks.properties)
            model = sdk.core().compile_model(network.model, target.name, properties)
        except CompileError as error:
            names = {node.name for node in error.nodes}
            blamed = [node for node in self.graph if node.name in names]
            raise CompileError(str(error), blamed) from error
        except RuntimeError as error:
            raise CompileError(sdk.brief(error)) from error
        nodes = [(node.name or "", node.op_type) for node in graph]
        manifest = Manifest(
            network.inputs, checks.conditions(), checks.properties, nodes, notes, own_bytes(graph)
        )
        return CompiledNetwork(model, manifest, checks.keep_alive)

    def _own_copy(self, shapes: Mapping[str, Sequence[int]] | None) -> ir.Graph:
        graph = self.graph
        is_copy = all(value.producer() for value in graph.outputs)
        if shapes or not is_copy or any(map(needs_expanding, graph)):
            return self._context.simplify(graph, shapes, expand=needs_expanding)
        return extract(list(graph), graph.outputs, graph.inputs)

    def _keeps_float32(self, node: ir.Node) -> bool:
        options = self._target.options
        return node.name in options.fp32_nodes or node.op_type in options.fp32_ops


def load(data: bytes | memoryview, target: Target, context: Context) -> CompiledNetwork:
    manifest, size = read_manifest(data)
    properties = target.properties(context, manifest.properties)
    blob = np.frombuffer(data, np.uint8, size)
    model, backing = import_blob(blob, target.name, properties)
    return CompiledNetwork(model, manifest, backing, [blob] if isinstance(data, memoryview) else [])


def own_bytes(graph: ir.Graph) -> int:
    """OpenVINO repacks the weights of products, and reads tables for Gather where they lie."""
    packed = sum(
        array.nbytes
        for value in graph.initializers.values()
        if (array := constant(value)) is not None
        and not all(use.node.op_type == "Gather" for use in value.uses())
    )
    sizes = sorted(math.prod(static_shape(v) or ()) for node in graph for v in node.outputs)
    return packed + 4 * sum(sizes[-3:]) + _BASE_BYTES + _NODE_BYTES * len(graph)
