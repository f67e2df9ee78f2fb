"""From a prepared graph to a program: plan it, compile each partition, recover from failures."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx_ir as ir

from ortcore.contract.errors import (
    CompileError,
    Fail,
    FallbackWarning,
    NeedsShapes,
    bug_behind,
    warn,
)
from ortcore.contract.executable import Observer, Span
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import (
    ControlStep,
    DeclinedEntry,
    NodeEntry,
    PartitionEntry,
    PartitionStep,
    Plan,
)
from ortcore.contract.provider import Context, Needs, Partition, Provider, Shapes
from ortcore.contract.text import escape_causes, multiline
from ortcore.contract.types import Array
from ortcore.graph.cut import extract
from ortcore.graph.model import port_of
from ortcore.graph.nodes import (
    attributes,
    bodies,
    captures,
    constant,
    constant_bytes,
    describe,
    node_name,
    reads,
)
from ortcore.planning.claims import CORE, IndexedGraph, Refused, Step
from ortcore.planning.deferral import has_huge_tensor, must_wait, tensor_inputs
from ortcore.planning.discovery import catalog
from ortcore.planning.placement import place
from ortcore.planning.selection import StartedProvider
from ortcore.runtime.compiled import CompiledStage, PlannedStage
from ortcore.runtime.deferred import DeferredStage
from ortcore.runtime.program import Program
from ortcore.runtime.stage import Stage

# After this many failures that blame single nodes, a provider loses the rest of the partition.
_MAX_RETRIES = 8

# What compiles each partition of a plan, by its number.
Compilations: TypeAlias = list[Callable[[], Stage]]


@dataclass(frozen=True)
class Builder:
    started: Sequence[StartedProvider]
    context: Context
    transfers: Transfers
    # Told of each compilation.
    observer: Observer | None = None
    # The providers whose partitions are placed but not compiled.
    planned: frozenset[str] = frozenset()
    retries: int = 0

    def build(
        self, graph: ir.Graph, *, barred: Sequence[Refused] = (), specialised: bool = False
    ) -> Program:
        """Plan `graph` and compile its partitions.

        Args:
            barred: nodes that the first provider has failed to compile.
            specialised: the graph already has the ranks or shapes that the first provider needs.
        """
        compilations: Compilations = []
        plan = self._plan(graph, compilations, barred=barred, specialised=specialised)
        return Program(plan, lambda step: compilations[step.number](), self.transfers)

    def _plan(
        self,
        graph: ir.Graph,
        compilations: Compilations,
        *,
        captured: Sequence[ir.Value] | None = None,
        barred: Sequence[Refused] = (),
        specialised: bool = False,
    ) -> Plan:
        """Plan `graph`, or as a body with these `captured` values as further inputs."""
        indexed = IndexedGraph(graph)
        nested = captured is not None
        placed, refusals = place(indexed, self.started, self.context, barred, nested=nested)
        inputs = tuple(map(port_of, (*graph.inputs, *(captured or ()))))
        fed = {port.name for port in inputs}
        operands = list(graph.outputs)
        steps: list[PartitionStep | ControlStep] = []
        builder = self._for_owners({step.owner for step in placed} - {CORE})
        for step in placed:
            if step.owner == CORE:
                node = indexed.nodes[step.nodes[0]]
                steps.append(builder._control_step(node, compilations))
                operands += filter(None, node.inputs)
                continue
            owner = builder._from(step.owner)
            entry = _partition_entry(owner.started[0].provider, indexed, step)
            known = specialised and step.owner == 0 and fed.issuperset(step.inputs)
            steps.append(PartitionStep(len(compilations), entry))
            compilations.append(functools.partial(owner._compile, indexed, step, entry, known))
        return Plan(
            inputs,
            {str(v.name): array for v in operands if (array := constant(v)) is not None},
            tuple(steps),
            tuple(map(port_of, graph.outputs)),
            tuple(_declined(indexed.nodes[refusal.node], refusal) for refusal in refusals),
        )

    def _for_owners(self, owners: set[int]) -> "Builder":
        if len({self.started[owner].provider.device for owner in owners}) == len(owners):
            return self
        return replace(self, context=replace(self.context, shares_device=True))

    def _from(self, first: int) -> "Builder":
        return replace(self, started=self.started[first:], retries=0) if first else self

    def _control_step(self, node: ir.Node, compilations: Compilations) -> ControlStep:
        captured = [value for value in captures(node) if value.const_value is None]
        inner, graphs = replace(self, context=replace(self.context, in_body=True)), bodies(node)
        return ControlStep(
            NodeEntry(node_name(node), node.op_type),
            node.version or 0,
            {name: value for name, value in attributes(node).items() if name not in graphs},
            tuple(None if value is None else value.name for value in node.inputs),
            tuple(str(value.name) for value in captured),
            tuple(map(port_of, node.outputs)),
            {name: inner._plan(g, compilations, captured=captured) for name, g in graphs.items()},
        )

    def _compile(
        self, indexed: IndexedGraph, step: Step, entry: PartitionEntry, specialised: bool
    ) -> Stage:
        """Compile the step on the first provider, or defer that until a call shows its inputs."""
        provider = self.started[0].provider
        # A provider may rewrite its copy, so each use of the partition takes a new one.
        copy = functools.partial(
            extract,
            [indexed.nodes[node] for node in step.nodes],
            [indexed.values[name] for name in step.outputs],
            [indexed.values[name] for name in step.inputs],
        )
        graph = copy()
        part = Partition(graph, str(graph.name))
        if provider.name in self.planned:
            return PlannedStage(provider, part, entry)
        may_wait = not specialised and provider.needs is not Needs.NOTHING
        if may_wait and (must_wait(graph, provider.needs) or has_huge_tensor(graph)):
            return self._deferred(graph, provider.needs, entry)

        positions = {node: position for position, node in enumerate(graph)}
        start = time.perf_counter_ns()
        try:
            executable = provider.compile(part, self.context)
        except CompileError as error:
            escape_causes(error)
            is_fixed = specialised and provider.needs is not Needs.RANKS
            if isinstance(error, NeedsShapes) and not is_fixed and must_wait(copy(), Needs.SHAPES):
                return self._deferred(copy(), Needs.SHAPES, entry)
            blamed = sorted({positions[node] for node in error.nodes if node in positions})
            return self._after_failure(copy(), error, blamed, specialised)
        finally:
            if self.observer:
                end = time.perf_counter_ns()
                self.observer.record(Span("compile", part.name, provider.name, start, end))
        device = provider.memory.device if provider.memory else HOST
        fallback = functools.partial(self._fallback, copy)
        return CompiledStage(executable, device, entry, fallback, allowed=len(self.started) > 1)

    def _fallback(self, copy: Callable[[], ir.Graph]) -> Stage:
        """Build on the later providers; if there are none, on the last resort, for its errors."""
        later = self.started[1:] or [StartedProvider(catalog().start_last_resort(), listed=True)]
        return replace(self, started=later, retries=0).build(copy())

    def _deferred(self, graph: ir.Graph, needs: Needs, entry: PartitionEntry) -> Stage:
        specialise = functools.partial(self._specialised, graph)
        limit = self.started[0].provider.max_variants
        return DeferredStage(tensor_inputs(graph), needs, limit, entry, self.transfers, specialise)

    def _specialised(self, graph: ir.Graph, shapes: Shapes, values: dict[str, Array]) -> Stage:
        return self.build(self.context.simplify(graph, shapes, values), specialised=True)

    def _after_failure(
        self, graph: ir.Graph, error: CompileError, blamed: Sequence[int], specialised: bool
    ) -> Stage:
        name, nodes = self.started[0].provider.name, list(graph)
        if not blamed or self.retries >= _MAX_RETRIES:
            blamed = range(len(nodes))
        others = f" and {len(blamed) - 1} more nodes" if len(blamed) > 1 else ""
        message = f"{name} failed to compile {describe(nodes[blamed[0]])}{others}: {error}"
        if len(self.started) == 1:
            raise Fail(
                multiline(message, "Fallback is disabled by session.disable_cpu_ep_fallback.")
            )
        barred = [Refused(node, name, "compile", f"compilation failed: {error}") for node in blamed]
        again = replace(self, retries=self.retries + 1)
        program = again.build(graph, barred=barred, specialised=specialised)
        message = multiline(message, "That part runs on the next provider.")
        warn(message, FallbackWarning, cause=bug_behind(error))
        return program


def _partition_entry(provider: Provider, indexed: IndexedGraph, step: Step) -> PartitionEntry:
    nodes = [indexed.nodes[position] for position in step.nodes]
    return PartitionEntry(
        provider.name,
        provider.device,
        [NodeEntry(node_name(node), node.op_type) for node in nodes],
        sum(map(constant_bytes, {value for node in nodes for value in reads(node)})),
        list(step.inputs),
        list(step.outputs),
    )


def _declined(node: ir.Node, refusal: Refused) -> DeclinedEntry:
    return DeclinedEntry(
        node_name(node), node.op_type, refusal.provider, refusal.detail, refusal.code
    )
