"""Opening a loaded model: start its providers, prepare its graph, and plan it for an engine."""

import contextlib
import functools
import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ortcore.contract.memory import Transfers
from ortcore.graph.ep_context import is_ep_context, sources
from ortcore.graph.flat import weights_of
from ortcore.graph.model import Model
from ortcore.graph.nodes import walk, weight_bytes
from ortcore.graph.types import type_name
from ortcore.planning.builder import Builder
from ortcore.planning.discovery import catalog
from ortcore.planning.dumps import plan_dump
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.saved_model import SaveRequest
from ortcore.planning.selection import CPU, Lead, ProviderRequest, StartedProvider, start
from ortcore.planning.settings import Settings
from ortcore.runtime.engine import Engine
from ortcore.runtime.observers.dump import FOLDER_ENTRY, Dump
from ortcore.runtime.observers.watch import watched
from ortcore.runtime.program import Program
from ortcore.runtime.report import Explanation, OperatorEntry
from ortcore.runtime.stage import Call

# Graphs are cyclic, so only the garbage collector frees their weights. Above this, it is called.
_COLLECT_ABOVE_BYTES = 8 * 2**20


class ModelEngine(Engine):
    """An engine that plans from the model's graph, and owns the providers that it starts."""

    def __init__(
        self, model: Model, requests: Sequence[ProviderRequest], settings: Settings
    ) -> None:
        self.context = make_context(settings, model)
        to_save = None if settings.plan_only else SaveRequest.of(model, settings.config)
        # With an accelerator listed, it is that one's work which the user wants saved.
        saves_cpu = bool(to_save or settings.saving) and all(r.name == CPU for r in requests)
        self.selection = start(
            requests,
            lead=Lead(sources(model.graph), not all(map(is_ep_context, model.graph)), saves_cpu),
            strict=settings.strict,
            compile_only=settings.plan_only or settings.plan_absent,
            operators=settings.operators,
        )
        self.settings, self._profiler = settings, settings.profiler
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.selection.close)
            started = tuple(
                s for s in self.selection.started if s.provider.name != settings.passed_over
            )
            started = started or (StartedProvider(catalog().start_last_resort(), listed=True),)
            providers = [provider for provider, _ in started]
            names = {provider.name for provider in providers}
            planned = frozenset(names if settings.plan_only else self.selection.absent)
            for provider in providers:
                if provider.name not in planned:
                    provider.anticipate(self.context)
            self.model = prepare(model, settings, self.context)
            # A call that overrides an initializer or reshapes a scalar needs the unfolded graph.
            may_depart = model.overridable or any(port.shape == () for port in self.model.inputs)
            self._loaded = model.graph if may_depart else self.model.graph
            transfers = Transfers(provider.memory for provider in providers if provider.memory)
            self._builder = Builder(started, self.context, transfers, settings.profiler, planned)
            super().__init__(self.model.interface, transfers, self.program_for)
            on_failure.callback(self.close)
            if to_save:
                to_save.fulfil(self.model, self.program)
            on_failure.pop_all()

    def program_for(self, departures: tuple[str, ...]) -> tuple[Program, Call]:
        graph, config = self._graph_for(departures), self.context.config
        dump = None
        if config.get(FOLDER_ENTRY):
            graph = self.context.simplify(graph)  # A dump adds outputs, and others share the graph.
            dump = Dump(plan_dump(graph, config), Path(config[FOLDER_ENTRY]), self.transfers)
        program = self._builder.build(graph)
        call: Call = program.__call__
        if self._profiler:
            weights = list(weights_of(graph).values())
            begin = functools.partial(
                self._profiler.run, self.transfers, weights, program.weight_bytes()
            )
            call = watched(call, begin)
        return program, dump.around(call) if dump else call

    def _graph_for(self, departures: tuple[str, ...]) -> ir.Graph:
        """The graph in which these initializers are inputs, and these scalars have any shape."""
        if not departures:
            return self.model.graph
        shapes = {p.name: None if p.name in departures else p.sizes for p in self.model.inputs}
        shapes |= {p.name: p.sizes for p in self.model.overridable if p.name in departures}
        return self.context.simplify(self._loaded, shapes)

    def reusable_model(self) -> Model:
        """What another engine needs to run this model, without its file."""
        return replace(self.model, graph=self._loaded)

    def explain(self) -> Explanation:
        return replace(super().explain(), operators=operators_needed(self.model.graph))

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        self.selection.close()
        size = weight_bytes(self.model.graph)
        del self.model, self._builder, self._loaded
        if size > _COLLECT_ABOVE_BYTES:
            gc.collect()


def operators_needed(graph: ir.Graph) -> list[OperatorEntry]:
    found: dict[tuple[str, str, int], list[ir.Node]] = {}
    for node in walk(graph):
        found.setdefault((node.domain, node.op_type, node.version or 0), []).append(node)
    return [OperatorEntry(*key, _types(nodes), len(nodes)) for key, nodes in sorted(found.items())]


def _types(nodes: list[ir.Node]) -> list[str]:
    values = (value for node in nodes for value in (*node.inputs, *node.outputs))
    return sorted({type_name(value.type) for value in values if value and value.type})
