"""Adding up outputs over several batches, on the nodes that computed them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import ray

from ortcore.frontend import Array, Value
from ortcore_cluster.calls import Lost, Ref, gather, sending
from ortcore_cluster.dispatch import ATTEMPTS, Dispatcher, Ticket
from ortcore_cluster.fleet import Fleet
from ortcore_cluster.pipeline import Pipeline

# From each batch's other outputs, what its summed ones are multiplied by.
Weigh: TypeAlias = Callable[[Sequence[Mapping[str, Value]]], Sequence[float]]

# How many terms one actor adds at a time.
_FAN_IN = 4


class _Term(NamedTuple):
    """Arrays by name, which lie in the object store of this actor's node."""

    actor: Ref
    arrays: Ref
    weight: float


class _Summand(Ticket):
    """A batch whose `summed` outputs stay on their nodes."""

    def __init__(self, inputs: Mapping[str, Value], shared: Ref, summed: Sequence[str]) -> None:
        super().__init__(inputs)
        self._shared, self._summed = shared, summed
        self.kept: list[tuple[Ref, Ref]] = []

    def send(self, pipeline: Pipeline) -> list[Ref]:
        actors = [worker.actor for worker in pipeline.workers]
        replies, kept = pipeline.wiring.send_keeping(
            actors, self.inputs, self._shared, self._summed
        )
        self.kept = [(actors[owner], ref) for owner, ref in zip(pipeline.wiring.owners, kept)]
        return replies


def summed_outputs(
    fleet: Fleet,
    feeds: Sequence[Mapping[str, Value]],
    shared: Mapping[str, Value],
    summed: Sequence[str],
    weigh: Weigh,
) -> tuple[dict[str, Array], list[dict[str, Value]]]:
    """The sums, and each batch's other outputs. Terms that a lost node held are computed again."""
    with fleet.in_use(), sending():
        shared_ref = ray.put(dict(shared))
    for _ in range(ATTEMPTS):
        tickets = [_Summand(feed, shared_ref, summed) for feed in feeds]
        _complete(Dispatcher(fleet), tickets)
        outputs = [{**shared, **ticket.outputs} for ticket in tickets]
        weights = weigh(outputs)
        terms = [
            _Term(actor, arrays, weight)
            for ticket, weight in zip(tickets, weights, strict=True)
            for actor, arrays in ticket.kept
            if weight
        ]
        with fleet.in_use():
            total = _added(fleet, terms)
            if isinstance(total, Lost):
                fleet.retire_dead()
                continue
        if isinstance(total, BaseException):
            raise total
        # An output that is a constant or an input comes from no stage.
        for name in set(summed).difference(total):
            total[name] = np.asarray(sum(w * found[name] for found, w in zip(outputs, weights)))
        return {name: total[name] for name in summed}, outputs
    raise Lost(f"A node was lost in each of {ATTEMPTS} attempts to add up the outputs: {total}")


def _complete(dispatcher: Dispatcher, tickets: Sequence[Ticket]) -> None:
    for ticket in tickets:
        dispatcher.submit(ticket)
    while not all(ticket.done for ticket in tickets):
        dispatcher.advance(tickets)
    for ticket in tickets:
        if ticket.error:
            raise ticket.error


def _added(fleet: Fleet, terms: Sequence[_Term]) -> dict[str, Array] | BaseException:
    """In a tree, so that only the total reaches the driver. Its order is fixed."""
    while len(terms) > 1 or any(term.weight != 1 for term in terms):
        groups = [terms[first : first + _FAN_IN] for first in range(0, len(terms), _FAN_IN)]
        terms = [_sum_of(group) for group in groups]
    if not terms:
        return {}
    return gather({0: terms[0].arrays}, fleet.options.run_timeout, fleet.closed)[0]


def _sum_of(terms: Sequence[_Term]) -> _Term:
    actors, arrays, weights = zip(*terms)
    return _Term(actors[0], actors[0].add.remote(weights, *arrays), 1)
