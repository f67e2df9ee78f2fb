"""`stateful` on a cluster: the driver's side of a sequence whose state stays on the stages."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ortcore.errors import InvalidArgument, OrtcoreError, StateLost
from ortcore.frontend import State, Transfers, Value
from ortcore_cluster.calls import Ref
from ortcore_cluster.compact import Compact, compacted
from ortcore_cluster.dispatch import ATTEMPTS, Dispatcher, Ticket
from ortcore_cluster.fleet import Fleet
from ortcore_cluster.pipeline import Pipeline
from ortcore_cluster.planning.caches import reads_only_shapes
from ortcore_cluster.stage_state import Turn

_sequence_ids = itertools.count()


class _OnStage(NamedTuple):
    """Takes the place, on the driver, of a carried value that a stage keeps."""

    pipeline: Pipeline
    # Zeros of its shape, if other stages read that.
    stand_in: Compact | None


class _Residence:
    """A sequence on one replica: which stage keeps each carried value.

    A stage keeps an output if no other stage reads the elements of its input. Any other carried
    value has to cross anyway, and the driver holds it.
    """

    def __init__(self, pipeline: Pipeline, carry: Mapping[str, str]) -> None:
        self.pipeline = pipeline
        self.id = next(_sequence_ids)
        self.completed = 0
        self.carries = [_kept_by(pipeline, at, carry) for at in range(len(pipeline.replica.stages))]
        self.kept = {output for kept in self.carries for output in kept}
        self.measured = {
            output
            for stage, kept in zip(pipeline.replica.stages, self.carries)
            for output, name in carry.items()
            if output in self.kept and output not in kept and name in stage.inputs
        }
        pipeline.sequences.add(self)

    def send(self, inputs: Mapping[str, Value], wanted: Collection[str]) -> list[Ref]:
        sent = {name: compacted(value) for name, value in inputs.items()}
        feeds, turns = [], []
        for stage, kept in zip(self.pipeline.replica.stages, self.carries):
            feeds.append(_feed({n: sent[n] for n in stage.inputs if n in sent}, {*kept.values()}))
            turns.append(
                Turn(
                    self.id,
                    self.completed,
                    {} if self.completed else kept,
                    [name for name in stage.outputs if name in wanted],
                    [name for name in kept if name in self.measured],
                )
            )
        return self.pipeline.send_turns(feeds, turns)

    def on_stage(self, output: str, results: Mapping[str, Value]) -> _OnStage:
        if output not in self.measured:
            return _OnStage(self.pipeline, None)
        return _OnStage(self.pipeline, Compact.zeros(results[output].shape, results[output].dtype))

    def leave(self, awaited: Sequence[Ref]) -> None:
        """Free the state, once the `awaited` replies have come."""
        self.pipeline.sequences.discard(self)
        if not self.pipeline.fault:
            for worker in self.pipeline.workers:
                worker.actor.forget.remote(self.id, *awaited)


def _kept_by(pipeline: Pipeline, number: int, carry: Mapping[str, str]) -> dict[str, str]:
    stages, indexed = pipeline.replica.stages, pipeline.spec.planner.indexed
    elsewhere = {value.name for value in indexed.graph.outputs}
    for stage in (*stages[:number], *stages[number + 1 :]):
        nodes = (node for node in stage.nodes if not reads_only_shapes(indexed.nodes[node]))
        elsewhere.update(value.name for node in nodes for value in indexed.reads[node])
    own = stages[number]
    return {
        output: name
        for output, name in carry.items()
        if output in own.outputs and name in own.inputs and name not in elsewhere
    }


def _feed(inputs: Mapping[str, Value], kept: Collection[str]) -> dict[str, Value]:
    """A stage's inputs, less those that it has `kept`, and with stand-ins for other stages'."""
    feed = {}
    for name, value in inputs.items():
        if not isinstance(value, _OnStage):
            feed[name] = value
        elif name not in kept:
            feed[name] = value.stand_in
    return feed


class _Sequence:
    """What it takes to free a state on its stages, also once the state has been collected."""

    def __init__(self, fleet: Fleet, carry: Mapping[str, str]) -> None:
        self.fleet, self.carry = fleet, carry
        self.residence: _Residence | None = None
        # A call that Ctrl-C left running. Actors take calls out of order, so all else waits for it.
        self.unfinished: Ticket | None = None

    def end(self) -> None:
        with contextlib.suppress(OrtcoreError), self.fleet.in_use():
            if self.residence:
                self.residence.leave(self.unfinished.awaited if self.unfinished else ())


class _Call(Ticket):
    """A call that relies on what the stages keep cannot be sent to another replica."""

    def __init__(
        self, sequence: _Sequence, inputs: Mapping[str, Value], asked: Sequence[str]
    ) -> None:
        keepers = (value.pipeline for value in inputs.values() if isinstance(value, _OnStage))
        self._keeper = next(keepers, None)
        super().__init__(inputs, 1 if self._keeper else ATTEMPTS)
        self._sequence, self._asked = sequence, asked

    def choose(self, fleet: Fleet) -> Pipeline:
        if self._keeper:
            if self._keeper.fault:
                raise self.loss(self._keeper)
            return self._keeper
        sequence = self._sequence
        if sequence.residence is None or sequence.residence.pipeline.fault:
            pipeline = fleet.least_busy(lambda pipeline: len(pipeline.sequences))
            sequence.residence = _Residence(pipeline, sequence.carry)
        return sequence.residence.pipeline

    def send(self, pipeline: Pipeline) -> list[Ref]:
        residence = self._sequence.residence
        assert residence is not None
        on_driver = self._sequence.carry.keys() - residence.kept
        return residence.send(self.inputs, {*self._asked, *on_driver})

    def loss(self, pipeline: Pipeline) -> Exception:
        if not self._keeper:
            return super().loss(pipeline)
        return StateLost(
            f"This sequence's state is gone: a stage of the replica on {pipeline.host_names()} was "
            f"lost ({pipeline.fault}). Run the sequence again from its first call."
        )


class ClusterState(State):
    """
    Args:
        session: is kept open for as long as this is.
    """

    def __init__(self, session: object, fleet: Fleet, carry: Mapping[str, str]) -> None:
        super().__init__(fleet.spec.model, carry)
        self._session, self._spec = session, fleet.spec
        self._dispatcher = Dispatcher(fleet)
        self._sequence = _Sequence(fleet, self.carry)
        self._finalizer = weakref.finalize(self, _end_dropped, self._sequence, os.getpid())
        self._finalizer.atexit = False

    def _transfers(self) -> Transfers:
        return Transfers(())

    def _execute(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: Any
    ) -> tuple[Sequence[Value], Sequence[Value], Transfers]:
        if run_options is not None:
            raise InvalidArgument("A cluster session takes no RunOptions.")
        on_stages = {name: value for name, value in feed.items() if isinstance(value, _OnStage)}
        fed = {name: value for name, value in feed.items() if name not in on_stages}
        inputs = self._spec.checked(fed, absent=on_stages)
        asked = names[: len(names) - len(self.carry)]
        results = self._complete(_Call(self._sequence, inputs | on_stages, asked))

        residence = self._sequence.residence
        assert residence is not None
        residence.completed += 1
        carried = [
            residence.on_stage(name, results) if name in residence.kept else results[name]
            for name in self.carry
        ]
        return [*inputs.values()], [*(results[name] for name in asked), *carried], self._transfers()

    def _complete(self, call: _Call) -> Mapping[str, Value]:
        sequence = self._sequence
        while sequence.unfinished and sequence.unfinished.awaited:
            self._dispatcher.advance([sequence.unfinished])
        sequence.unfinished = call
        self._dispatcher.complete(call)
        sequence.unfinished = None
        if call.error:
            raise call.error
        return call.outputs

    def close(self) -> None:
        super().close()
        if self._finalizer.detach():
            self._sequence.end()
        self._session = None


def _end_dropped(sequence: _Sequence, owner: int) -> None:
    """The collector may call this on a thread that holds Ray's locks or ours, so another works."""
    if sequence.residence and os.getpid() == owner:
        threading.Thread(target=sequence.end, name="ortcore-forget").start()
