"""A model, ready to run on a list of providers. The public sessions are thin layers over this."""

import functools
import gc
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Fail
from ortcore.contract.memory import HOST, Transfers, Value
from ortcore.contract.provider import RunContext
from ortcore.graph.ep_context import sole_sources
from ortcore.graph.flat import weights_of
from ortcore.graph.model import Model
from ortcore.graph.nodes import weight_bytes
from ortcore.planning.builder import Builder
from ortcore.planning.discovery import catalog
from ortcore.planning.preparation import Settings, make_context, prepare, unknown_name
from ortcore.planning.saved_model import ContextRequest
from ortcore.planning.selection import ProviderRequest, start
from ortcore.runtime.feeds import InputChecker, MissingInput, owned
from ortcore.runtime.observers.dump import FOLDER_ENTRY, Dump
from ortcore.runtime.observers.watch import Call, watched
from ortcore.runtime.program import Program
from ortcore.runtime.report import DeclinedEntry, Explanation, OperatorEntry, PartitionEntry

# Graphs are cyclic, so only the garbage collector frees their weights. Above this, it is called.
_COLLECT_ABOVE_BYTES = 8 * 2**20
# Programs kept besides the first.
_MAX_DEPARTURES = 8


class Engine:
    """Thread-safe. Call `close` when no run is in progress."""

    def __init__(
        self, model: Model, requests: Sequence[ProviderRequest], settings: Settings
    ) -> None:
        self.context = make_context(settings, model)
        to_save = None if settings.plan_only else ContextRequest.of(model, settings.config)
        self.selection = start(
            requests,
            compiled_by=sole_sources(model.graph),
            strict=settings.strict,
            compile_only=settings.plan_only or settings.plan_absent,
            operators=settings.operators,
        )
        self._profiler = settings.profiler
        try:
            started = tuple(self.selection.started)
            names = {seat.provider.name for seat in started}
            planned = frozenset(names if settings.plan_only else self.selection.absent)
            for seat in started:
                if seat.provider.name not in planned:
                    seat.provider.anticipate(self.context)
            self.model = prepare(model, settings, self.context)
            self.transfers = Transfers(s.provider.memory for s in started if s.provider.memory)
            last = catalog().last_resort
            self._builder = Builder(
                started,
                self.context,
                self.transfers,
                last(last.Options()),
                settings.profiler,
                planned,
            )
            self.program, self._call = self._build(self.model.graph)
        except BaseException:
            self.selection.close()
            raise
        # ONNX Runtime takes any shape for a scalar input, and some tools write "scalar" for "any".
        self._scalars = {port.name for port in self.model.inputs if port.shape == ()}
        self._inputs = [
            InputChecker(port, self.transfers, any_rank=port.name in self._scalars)
            for port in self.model.inputs
        ]
        self._overridable = {p.name: InputChecker(p, self.transfers) for p in model.overridable}
        self._positions = {port.name: at for at, port in enumerate(model.outputs)}
        # The first program folds overridable initializers and takes scalars for scalars. A call
        # that departs from that gets another, from the graph as it was loaded.
        self._unfolded = model.graph if model.overridable or self._scalars else None
        self._departures: dict[tuple[str, ...], tuple[Program, Call]] = {}
        self._lock = threading.Lock()
        if to_save:
            try:
                to_save.fulfil(self.model, self.program)
            except BaseException:
                self.close()
                raise

    def _build(self, graph: ir.Graph) -> tuple[Program, Call]:
        """The graph's program, and the way to call it with the session's observers attached."""
        config = self.context.config
        dump = None
        if config.get(FOLDER_ENTRY):
            graph = self.context.simplify(graph)  # A dump adds outputs, and others share the graph.
            dump = Dump(graph, config, self.transfers)
        program = self._builder.build(graph)
        call: Call = program.__call__
        if self._profiler:
            weights = list(weights_of(graph).values())
            begin = functools.partial(
                self._profiler.run, self.transfers, weights, program.weight_bytes()
            )
            call = watched(call, begin)
        return program, dump.around(call) if dump else call

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run: RunContext
    ) -> list[Value]:
        """The named outputs, or all of them, on the host and owned by the caller."""
        inputs, outputs = self.execute(names, feed, run)
        if self.transfers.memories:
            outputs = [self.transfers.move(value, HOST) for value in outputs]
        return owned(outputs, inputs)

    def execute(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run: RunContext
    ) -> tuple[list[Value], Sequence[Value]]:
        """The checked inputs, and the outputs as they were computed: on any device, maybe views."""
        if type(feed) is not dict and not hasattr(feed, "keys"):
            raise TypeError(f"input_feed must be a dict by name, not {type(feed).__name__}.")
        call = self._call
        inputs = []
        found = 0
        departures: tuple[str, ...] = ()
        for checker in self._inputs:
            value = feed.get(checker.name)
            if not (
                type(value) is np.ndarray
                and value.dtype is checker.dtype
                and value.shape == checker.accepted_shape
                and value.flags.aligned
            ):
                if checker.name not in feed:
                    self._check_names(feed)
                    found -= 1
                value = checker.convert(value)
                if checker.name in self._scalars and getattr(value, "shape", ()) != ():
                    departures += (checker.name,)
            found += 1
            inputs.append(value)
        if found != len(feed):
            self._check_names(feed)
            overridden = tuple(name for name in self._overridable if name in feed)
            inputs += [self._overridable[name].convert(feed[name]) for name in overridden]
            departures += overridden
        if departures:
            call = self._departing(departures)
        wanted = self._output_positions(names) if names else None
        if run.terminate:
            run.stop_if_terminated()
        outputs = call(inputs, run)
        return inputs, outputs if wanted is None else [outputs[at] for at in wanted]

    def _output_positions(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names or None, not {names!r}.")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            raise unknown_name("output", error.args[0], self._positions) from None

    def check_required(self, feed: Mapping[str, Any]) -> None:
        missing = [c.name for c in self._inputs if c.name not in feed and not c.optional]
        if missing:
            raise MissingInput(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        self.check_required(feed)
        valid = [*(checker.name for checker in self._inputs), *self._overridable]
        for name in feed.keys() - set(valid):
            raise unknown_name("input", name, valid)

    def _departing(self, names: tuple[str, ...]) -> Call:
        """The program in which these initializers are inputs, and these scalars have any shape."""
        with self._lock:
            if names not in self._departures:
                assert self._unfolded is not None
                shapes = {p.name: None if p.name in names else p.sizes for p in self.model.inputs}
                shapes |= {p.name: p.sizes for p in self.model.overridable if p.name in names}
                if len(self._departures) >= _MAX_DEPARTURES:
                    # It may be running, so it is left to the garbage collector, not closed.
                    del self._departures[next(iter(self._departures))]
                self._departures[names] = self._build(self.context.simplify(self._unfolded, shapes))
            return self._departures[names][1]

    def reusable_model(self) -> Model:
        """What another engine needs to run this model, without its file."""
        return self.model if self._unfolded is None else replace(self.model, graph=self._unfolded)

    def explain(self) -> Explanation:
        report = Explanation(operators=OperatorEntry.needed_by(self.model.graph))
        for entry in self.program.entries():
            if isinstance(entry, PartitionEntry):
                report.partitions.append(entry)
            elif isinstance(entry, DeclinedEntry):
                report.declined.append(entry)
            else:
                report.control_flow.append(entry)
        report.declined = list(dict.fromkeys(report.declined))
        return report

    def close(self) -> None:
        if self._call is _closed:
            return
        self._call = _closed
        for program in (self.program, *(built for built, _ in self._departures.values())):
            program.close()
        self.selection.close()
        size = weight_bytes(self.model.graph)
        del program, self.program, self.model, self._builder, self._unfolded, self._departures
        if size > _COLLECT_ABOVE_BYTES:
            gc.collect()


def _closed(inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
    raise Fail("The session is closed.")
