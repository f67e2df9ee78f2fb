"""From a prepared graph to a program: place its nodes, compile each step, recover from failures."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortcore.contract.errors import (
    CompileError,
    Fail,
    FallbackWarning,
    NeedsShapes,
    bug_behind,
    warn,
)
from ortcore.contract.memory import Transfers
from ortcore.contract.provider import Context, Needs, Observer, Partition, Provider, Span
from ortcore.contract.text import escape_causes, multiline
from ortcore.graph.cut import extract
from ortcore.graph.nodes import Array, bodies, captures, constant, describe
from ortcore.graph.simplify import Shapes
from ortcore.planning.claims import CORE, IndexedGraph, Refused, Step
from ortcore.planning.placement import place
from ortcore.planning.selection import StartedProvider
from ortcore.runtime.compiled import CompiledStage, PlannedStage
from ortcore.runtime.control_flow import CONTROL_FLOW
from ortcore.runtime.deferred import DeferredStage, has_huge_tensor, must_wait
from ortcore.runtime.program import Call, Program
from ortcore.runtime.report import DeclinedEntry, PartitionEntry
from ortcore.runtime.stage import Stage, partition_entry

# After this many failures that blame single nodes, a provider loses the rest of the partition.
_MAX_RETRIES = 8


@dataclass(frozen=True)
class Builder:
    started: Sequence[StartedProvider]
    context: Context
    transfers: Transfers
    # Runs what a strict session's provider declines, to tell bad input from a true refusal.
    last_resort: Provider
    # Told of each compilation.
    observer: Observer | None = None
    # The providers whose partitions are placed but not compiled.
    planned: frozenset[str] = frozenset()
    retries: int = 0

    def build(
        self,
        graph: ir.Graph,
        *,
        captured: Sequence[ir.Value] | None = None,
        barred: Sequence[Refused] = (),
        specialised: bool = False,
    ) -> Program:
        """Build `graph`, or as a body with these `captured` values as further inputs.

        Args:
            barred: nodes that the first provider has failed to compile.
            specialised: the inputs are as well known as the first provider needs.
        """
        indexed = IndexedGraph(graph)
        plan = place(indexed, self.started, self.context, barred, nested=captured is not None)
        inputs = [str(value.name) for value in (*graph.inputs, *(captured or ()))]
        operands = list(graph.outputs)
        calls: list[Call] = []
        builder = self._for_owners({step.owner for step in plan.steps} - {CORE})
        try:
            for step in plan.steps:
                if step.owner == CORE:
                    node = indexed.nodes[step.nodes[0]]
                    calls.append(builder._control_flow(node))
                    operands += filter(None, node.inputs)
                else:
                    settled = specialised and step.owner == 0 and set(step.inputs) <= set(inputs)
                    stage = builder._from(step.owner)._partition(indexed, step, settled)
                    calls.append(Call(stage, step.inputs, step.outputs))
        except BaseException:
            for call in calls:
                call.stage.close()
            raise
        return Program(
            inputs,
            {str(v.name): constant(v) for v in operands if v.const_value is not None},
            calls,
            [str(value.name) for value in graph.outputs],
            self.transfers,
            [_declined(indexed.nodes[refusal.node], refusal) for refusal in plan.refusals],
        )

    def _for_owners(self, owners: set[int]) -> "Builder":
        if len({self.started[owner].provider.device for owner in owners}) == len(owners):
            return self
        return replace(self, context=replace(self.context, shares_device=True))

    def _from(self, seat: int) -> "Builder":
        return replace(self, started=self.started[seat:], retries=0) if seat else self

    def _control_flow(self, node: ir.Node) -> Call:
        captured = [value for value in captures(node) if value.const_value is None]
        inner = replace(self, context=replace(self.context, in_body=True))
        programs = {
            name: inner.build(body, captured=captured) for name, body in bodies(node).items()
        }
        return Call(
            CONTROL_FLOW[node.op_type](node, programs, self.transfers),
            [None if value is None else value.name for value in (*node.inputs, *captured)],
            [value.name or None for value in node.outputs],
        )

    def _partition(self, indexed: IndexedGraph, step: Step, settled: bool) -> Stage:
        """The step on the first provider."""
        provider = self.started[0].provider
        # A provider may rewrite its copy, so each use of the partition takes a new one.
        copy = functools.partial(
            extract,
            [indexed.nodes[node] for node in step.nodes],
            [indexed.values[name] for name in step.outputs],
            [indexed.values[name] for name in step.inputs],
        )
        graph = copy()
        part, entry = Partition(graph, str(graph.name)), partition_entry(provider, graph)
        if provider.name in self.planned:
            return PlannedStage(provider, part, entry)
        compiles = provider.needs is not Needs.NOTHING
        if (
            not settled
            and compiles
            and (must_wait(graph, provider.needs) or has_huge_tensor(graph))
        ):
            return self._late(graph, provider.needs, entry)

        positions = {node: position for position, node in enumerate(graph)}
        start = time.perf_counter_ns()
        try:
            executable = provider.compile(part, self.context)
        except CompileError as error:
            escape_causes(error)
            is_fixed = settled and provider.needs is not Needs.RANKS
            if isinstance(error, NeedsShapes) and not is_fixed and must_wait(copy(), Needs.SHAPES):
                return self._late(copy(), Needs.SHAPES, entry)
            blamed = sorted({positions[node] for node in error.nodes if node in positions})
            return self._after_failure(copy(), error, blamed, settled)
        finally:
            if self.observer:
                end = time.perf_counter_ns()
                self.observer.record(Span("compile", part.name, provider.name, start, end))
        allowed = len(self.started) > 1
        spare = (
            self
            if allowed
            else replace(self, started=[*self.started, StartedProvider(self.last_resort, True)])
        )
        return CompiledStage(
            provider, executable, entry, lambda: spare._from(1).build(copy()), allowed=allowed
        )

    def _late(self, graph: ir.Graph, needs: Needs, entry: PartitionEntry) -> Stage:
        specialise = functools.partial(self._specialised, graph)
        limit = self.started[0].provider.max_variants
        return DeferredStage(graph, needs, limit, entry, self.transfers, specialise)

    def _specialised(self, graph: ir.Graph, shapes: Shapes, values: dict[str, Array]) -> Stage:
        return self.build(self.context.simplify(graph, shapes, values), specialised=True)

    def _after_failure(
        self, graph: ir.Graph, error: CompileError, blamed: Sequence[int], settled: bool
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
        program = again.build(graph, barred=barred, specialised=settled)
        message = multiline(message, "That part runs on the next provider.")
        warn(message, FallbackWarning, cause=bug_behind(error))
        return program


def _declined(node: ir.Node, refusal: Refused) -> DeclinedEntry:
    return DeclinedEntry(
        node.name or "", node.op_type, refusal.provider, refusal.detail, refusal.code
    )
