"""Planning as many replicas of a model as some hosts can hold, each a pipeline of stages."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from ortcore.errors import Fail
from ortcore.frontend import (
    Context,
    IndexedGraph,
    Refused,
    Step,
    describe,
    format_bytes,
    unplaceable,
)
from ortcore_cluster.planning.balance import balance
from ortcore_cluster.planning.branches import split_branches
from ortcore_cluster.planning.costs import Costs, estimate
from ortcore_cluster.planning.linear import LinearGraph, Segment, linearizations, weights_read
from ortcore_cluster.planning.offers import NEVER, TIER, Host
from ortcore_cluster.planning.routes import Route, find_route, route_seconds


@dataclass(frozen=True)
class Replica:
    """One copy of the model. A stage's `owner` is a position in `hosts`."""

    hosts: tuple[Host, ...]
    stages: tuple[Step, ...]
    # For each stage, why it is where it is.
    reasons: tuple[str, ...]
    # The providers' places, summed over all nodes: in the user's list and the CPU chain.
    rank_sums: tuple[int, int]
    # Nodes that a better provider would take, on a host that they were not sent to.
    passed_over: tuple[Refused, ...] = ()
    # Estimates, for the values that cross.
    value_bytes: Mapping[str, int] = field(default_factory=dict)

    def nodes_of(self, host: int) -> list[int]:
        return [node for stage in self.stages if stage.owner == host for node in stage.nodes]


class Planner:
    def __init__(self, graph: ir.Graph, context: Context) -> None:
        self.indexed = IndexedGraph(graph)
        self.context = context
        self.weight_bytes = self.weight_bytes_of(range(len(self.indexed.nodes)))

    def weight_bytes_of(self, nodes: Sequence[int]) -> int:
        return sum(weights_read(self.indexed.nodes[node] for node in nodes).values())

    @functools.cached_property
    def _costs(self) -> Costs:
        return estimate(self.indexed.graph, self.context)

    def replicas(self, hosts: Sequence[Host]) -> Iterator[Replica]:
        """The best replica, then the best on the hosts that are left, until they are too few.

        Raises, with the reason, if there can be none at all.
        """
        left = sorted(hosts, key=lambda host: -host.cpus)
        replica = self._best(left)
        if replica is None:
            raise self._why_not(hosts)
        while replica:
            yield replica
            left = [host for host in left if host not in replica.hosts]
            replica = self._copy_onto(replica, left) or self._best(left)

    def _copy_onto(self, replica: Replica, hosts: Sequence[Host]) -> Replica | None:
        """The same plan on hosts like its own, which saves planning anew on a large cluster."""
        chosen: list[Host] = []
        for number, old in enumerate(replica.hosts):
            size = self.weight_bytes_of(replica.nodes_of(number))
            alike = (
                host
                for host in hosts
                if host not in chosen
                and host.budget >= size
                and (host.cpus, host.offer) == (old.cpus, old.offer)
            )
            if (found := next(alike, None)) is None:
                return None
            chosen.append(found)
        return replace(replica, hosts=tuple(chosen))

    def _best(self, hosts: Sequence[Host]) -> Replica | None:
        offers = list(dict.fromkeys(host.offer for host in hosts))
        best = tuple(min(ranks) for ranks in zip(*(offer.ranks for offer in offers)))
        if not hosts or NEVER in best:
            return None
        for host in hosts:
            if host.budget >= self.weight_bytes and host.offer.ranks == best:
                stages = self.indexed.steps([(0, range(len(best)))] if best else [])
                reason = "it holds the whole model, and no node has a better provider for any part"
                return Replica((host,), stages, (reason,), _rank_sums(np.array(best, int)))

        found = []
        for line in linearizations(self.indexed, self._costs, offers):
            if route := find_route(line, hosts, strict=self.context.strict):
                # Before balancing, which may trade a little rank for a narrower cut.
                listed, _ = _rank_sums(line.ranks_along(route))
                route = balance(line, route)
                found.append(((listed, route_seconds(line, route)), line, route))
        return self._replica(*min(found, key=lambda entry: entry[0])[1:]) if found else None

    def _replica(self, line: LinearGraph, route: Route) -> Replica:
        hosts = tuple(dict.fromkeys(segment.host for segment in route))
        members = [
            sorted(n for unit in line.units[segment.span] for n in unit) for segment in route
        ]
        segment_of = {node: at for at, nodes in enumerate(members) for node in nodes}
        waves = [(hosts.index(segment.host), nodes) for segment, nodes in zip(route, members)]
        stages = self.indexed.steps(split_branches(self.indexed, self._costs.seconds, waves))
        reasons, seen = [], set()
        for stage in stages:
            at = segment_of[stage.nodes[0]]
            apart = "it is apart from its host's last stage so that branches run side by side"
            reasons.append(apart if at in seen else self._reason(line, route, at))
            seen.add(at)
        return Replica(
            hosts,
            stages,
            tuple(reasons),
            _rank_sums(line.ranks_along(route)),
            tuple(refusal for segment in route for refusal in _passed_over(line, segment)),
            self._costs.value_bytes,
        )

    def _reason(self, line: LinearGraph, route: Route, at: int) -> str:
        host, start, stop = route[at]
        if len(route) == 1:
            return "it holds the whole model, and a better provider would not repay the hops"
        other = route[at - 1 if at else 1].host
        ranks, rivals = line.ranks(host)[start:stop], line.ranks(other)[start:stop]
        if (better := ranks[ranks < rivals]).size:
            provider = host.offer.providers.get(int(better.min()), "a provider")
            return f"{provider} takes nodes here that it does not take on the neighbouring host"
        return (
            f"the model's {format_bytes(self.weight_bytes)} of weights are shared out within the "
            "budgets, cut where the stages are even and few bytes cross"
        )

    def _why_not(self, hosts: Sequence[Host]) -> Exception:
        if not hosts:
            return Fail("No node of the cluster can be used.")
        indexed = self.indexed
        able = [[h for h in hosts if h.offer.ranks[n] < NEVER] for n in range(len(indexed.nodes))]
        for position, node in enumerate(indexed.nodes):
            if not able[position]:
                refusals = [
                    refusal._replace(provider=f"{refusal.provider} on {host.name}")
                    for host in hosts
                    for refusal in host.offer.refusals
                    if refusal.node == position
                ]
                return unplaceable(node, refusals, self.context)
        budgets = ", ".join(f"{format_bytes(host.budget)} on {host.name}" for host in hosts)
        message = (
            f"The model's {format_bytes(self.weight_bytes)} of weights do not fit the nodes' "
            f"budgets, which are {format_bytes(sum(host.budget for host in hosts))} in all: "
            f"{budgets}."
        )
        for position, node in enumerate(indexed.nodes):
            size, most = self.weight_bytes_of([position]), max(h.budget for h in able[position])
            if size > most:
                message += (
                    f" {describe(node)} alone needs {format_bytes(size)}, and the largest budget "
                    f"where it can run is {format_bytes(most)}."
                )
                break
        return Fail(f"{message} Add nodes, or raise ORTCORE_WEIGHT_BUDGET on them.")


def _rank_sums(ranks: np.ndarray) -> tuple[int, int]:
    return int((ranks // TIER).sum()), int((ranks % TIER).sum())


def _passed_over(line: LinearGraph, segment: Segment) -> Iterator[Refused]:
    detail = "the node that has this provider lacks the weight budget, or is not worth the hop"
    for unit in range(segment.start, segment.stop):
        if line.is_demoted(segment.host, unit):
            provider = line.providers.get(int(line.best_ranks[unit]), "")
            yield from (Refused(node, provider, "placement", detail) for node in line.units[unit])
