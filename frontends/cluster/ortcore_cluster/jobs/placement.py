"""Keeping a job to replicas that give the same numbers: those with the same providers."""

from collections.abc import Iterator, Sequence

from ortcore.errors import Fail, warn
from ortcore_cluster.planning.planner import Replica


def providers_of(replica: Replica) -> list[str]:
    """Each with its device."""
    ranks = {
        (number, host.offer.ranks[node])
        for number, host in enumerate(replica.hosts)
        for node in replica.nodes_of(number)
    }
    offers = ((replica.hosts[number].offer, rank) for number, rank in ranks)
    return sorted({f"{offer.providers[rank]} on {offer.devices[rank]}" for offer, rank in offers})


class SameProviders:
    """A fleet's choice among replicas. The first that is offered decides, if nothing has yet."""

    def __init__(self, providers: Sequence[str] | None) -> None:
        self._providers = None if providers is None else list(providers)
        self._has_warned = False

    def __call__(self, offered: Iterator[Replica], running: Sequence[Replica]) -> Iterator[Replica]:
        others: list[Replica] = []
        is_served = bool(running)
        for replica in offered:
            self._providers = providers_of(replica) if self._providers is None else self._providers
            if providers_of(replica) == self._providers:
                is_served = True
                yield replica
            else:
                others.append(replica)
        if others and not (is_served and self._has_warned):
            message = (
                f"The job runs on {self._providers}, and {others[0].hosts[0].name} would use "
                f"{providers_of(others[0])}, which may give other numbers. Such nodes are used "
                "only with --mix-providers."
            )
            if not is_served:
                raise Fail(message)
            self._has_warned = True
            warn(message)
