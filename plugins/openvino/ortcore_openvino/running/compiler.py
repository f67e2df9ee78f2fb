"""From a graph to a compiled model, through the cache if there is one."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import CompileError, Context, constant, digest, extract, static_shape
from ortcore_openvino import sdk
from ortcore_openvino.branches import BranchSpecialized
from ortcore_openvino.building.build import build_model
from ortcore_openvino.building.checks import conditions_of
from ortcore_openvino.building.choices import choose
from ortcore_openvino.building.tensor import BuildState
from ortcore_openvino.claims import needs_expanding
from ortcore_openvino.device import Target, cpu_properties_for
from ortcore_openvino.rewrites import rewrite
from ortcore_openvino.running.compiled import CompiledModel, Manifest, releasing
from ortcore_openvino.running.profile import labels
from ortcore_openvino.running.store import Store

# What any compiled model takes, and what each of its nodes does.
_BASE_BYTES, _NODE_BYTES = 2**20, 2**14
_LEND_FROM_BYTES = 2**22


class CompileRequest(NamedTuple):
    """Which of a graph's variants to compile."""

    nan_safe: bool
    shapes: Mapping[str, Sequence[int]] | None = None
    # Hold every weight, for a model that is saved without its graph.
    complete: bool = False


class Compiler:
    def __init__(
        self, specialized: BranchSpecialized, target: Target, context: Context, store: Store | None
    ) -> None:
        self.graph, self._assumed = specialized.graph, specialized.assumed
        self.target, self.context, self._store = target, context, store
        self._digest = digest(self.graph) if store else None

    def compile(self, request: CompileRequest) -> CompiledModel:
        if self._store is None:
            return self._build(request)
        key = self._store.key(self._digest, self._assumed, request)
        compiled = self._store.fetch(key, functools.partial(self._build, request))
        return dataclasses.replace(compiled, table_arrays=self._arrays(compiled.manifest.tables))

    def _build(self, request: CompileRequest) -> CompiledModel:
        target, graph = self.target, self._own_copy(request.shapes)
        notes = rewrite(graph, target, nan_safe=request.nan_safe)
        state = BuildState(choose(graph, nan_safe=request.nan_safe, target=target))
        tables = [] if request.complete else self._tables(graph)
        weights = self._arrays(list(self.graph.initializers))
        try:
            built, inputs = build_model(graph, state, target.narrow_type, self._assumed, tables)
            wanted = state.properties | cpu_properties_for(graph)
            properties = target.properties(self.context, wanted)
            make = functools.partial(sdk.core().compile_model, built, target.name, properties)
            with releasing(weights):
                model = make()
        except CompileError as error:
            names = {node.name for node in error.nodes}
            blamed = [node for node in self.graph if node.name in names]
            raise CompileError(str(error), blamed) from error
        except RuntimeError as error:
            raise CompileError(sdk.brief(error)) from error
        manifest = Manifest(
            inputs,
            [str(table.name) for table in tables],
            conditions_of(state),
            wanted,
            labels(graph),
            [*notes, *target.notes],
            _own_bytes(graph),
        )
        table_arrays = self._arrays(manifest.tables)
        return CompiledModel(model, make, manifest, state.keep_alive, table_arrays, weights)

    def _own_copy(self, shapes: Mapping[str, Sequence[int]] | None) -> ir.Graph:
        graph = self.graph
        all_computed = all(value.producer() for value in graph.outputs)
        if shapes or not all_computed or any(map(needs_expanding, graph)):
            return self.context.simplify(graph, shapes, expand=needs_expanding)
        return extract(list(graph), graph.outputs, graph.inputs)

    def _tables(self, graph: ir.Graph) -> list[ir.Value]:
        """Embeddings become inputs, so that neither the model nor the cache has a copy."""
        if not self.target.is_exact_cpu or None not in map(static_shape, graph.inputs):
            return []
        return [
            value
            for name, value in graph.initializers.items()
            if name in self.graph.initializers
            and (array := constant(value)) is not None
            and array.dtype == np.float32
            and array.ndim == 2
            and array.nbytes >= _LEND_FROM_BYTES
            and _is_looked_up(value)
        ]

    def _arrays(self, names: Sequence[str]) -> list[Any]:
        return [constant(self.graph.initializers[name]) for name in names]


def _is_looked_up(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        node.op_type == "EmbedLayerNormalization"
        or (node.op_type == "Gather" and not node.attributes.get_int("axis"))
        for node in value.consumers()
    )


def _own_bytes(graph: ir.Graph) -> int:
    """OpenVINO repacks the weights that it multiplies by, and reads embedding tables in place."""
    packed = sum(
        array.nbytes
        for value in graph.initializers.values()
        if (array := constant(value)) is not None and not _is_looked_up(value)
    )
    sizes = sorted(math.prod(static_shape(v) or ()) for node in graph for v in node.outputs)
    return packed + 4 * sum(sizes[-3:]) + _BASE_BYTES + _NODE_BYTES * len(graph)
