"""Spreading weights: the driver sends each parcel once, and nodes pass it on in a binary tree."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

import ray

from ortcore.frontend import Array
from ortcore_cluster.calls import Ref, gather, sending
from ortcore_cluster.pipeline import Worker
from ortcore_cluster.resources import LENDING
from ortcore_cluster.worker import Parcel, pieces_of

# Weights pass through the object stores in parcels of this size, so those may be small.
PARCEL_BYTES = 8 * 2**20


def parcels(weights: Mapping[str, Array], names: Iterable[str]) -> Iterator[Parcel]:
    pieces: list[tuple[str, int, int]] = []
    room = PARCEL_BYTES
    for name in names:
        array, start = weights[name], 0
        while start < array.size:
            stop = min(array.size, start + max(room // array.itemsize, 1))
            pieces.append((name, start, stop))
            room, start = room - (stop - start) * array.itemsize, stop
            if room <= 0:
                yield tuple(pieces)
                pieces, room = [], PARCEL_BYTES
    if pieces:
        yield tuple(pieces)


def spread_weights(
    workers: Sequence[Worker], lenders: Sequence[Worker], timeout: float, closed: threading.Event
) -> dict[Worker, BaseException]:
    """Give each worker its weights, and return the errors of those that did not take them.

    Args:
        lenders: running workers. One that has the same weights stands in for the driver.
    """
    failures: dict[Worker, BaseException] = {}

    def failed(calls: Mapping[Worker, Ref]) -> dict[Worker, BaseException]:
        answers = gather(calls, timeout, closed)
        return {w: answer for w, answer in answers.items() if isinstance(answer, BaseException)}

    for names in dict.fromkeys(worker.weights for worker in workers):
        alike = [worker for worker in workers if worker.weights == names]
        lender = next((worker for worker in lenders if worker.weights == names), None)
        weights = alike[0].pipeline.spec.weights
        for parcel in parcels(weights, names):
            source = _lent(lender, parcel) if lender else _put(weights, parcel)
            if missed := failed(_pass_on(source, [w for w in alike if w not in failures])):
                # The fault may lie with the node that they were to get it from.
                lender, source = None, _put(weights, parcel)
                failures |= failed({w: w.actor.receive.remote(source) for w in missed})
    return failures


def _lent(lender: Worker, parcel: Parcel) -> Ref:
    return lender.actor.lend.options(concurrency_group=LENDING).remote(parcel)


def _put(weights: Mapping[str, Array], parcel: Parcel) -> Ref:
    with sending():
        return ray.put(pieces_of(weights, parcel))


def _pass_on(source: Ref, workers: Sequence[Worker]) -> dict[Worker, Ref]:
    """Each worker's receipt. The workers of a node read one copy, from its object store."""
    nodes: dict[str, list[Worker]] = {}
    for worker in workers:
        nodes.setdefault(worker.node.id, []).append(worker)
    receipts = {}
    # Node n reads copy n, and makes the copy that the nodes 2n + 1 and 2n + 2 read.
    copies = [source]
    for number, (first, *others) in enumerate(nodes.values()):
        if len(copies) < len(nodes):
            receive = first.actor.receive_and_pass_on.options(num_returns=2)
            receipts[first], copy = receive.remote(copies[number])
            copies += [copy, copy]
        else:
            others.append(first)
        receipts |= {worker: worker.actor.receive.remote(copies[number]) for worker in others}
    return receipts
