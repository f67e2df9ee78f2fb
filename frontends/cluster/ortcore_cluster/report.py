"""What `explain()` adds on a cluster: the nodes, the stages, what crosses between them, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ortcore.frontend import DeclinedEntry, Explanation, format_bytes, multiline
from ortcore_cluster.pipeline import Pipeline
from ortcore_cluster.planning.costs import NOMINAL_BATCH
from ortcore_cluster.resources import RayNode
from ortcore_cluster.survey import Survey

_MAX_REPLICAS_SHOWN = 4


@dataclass
class HostEntry:
    host: str
    name: str
    address: str
    # Reserved from Ray by this session.
    cpus: float
    gpus: float
    weight_bytes: int
    weight_budget: int | None
    # The device of each provider that started there.
    providers: dict[str, str]
    # Why it runs nothing, if that is so.
    unused: str | None


@dataclass
class StageEntry:
    replica: int
    stage: int
    host: str
    nodes: int
    weight_bytes: int
    reason: str


@dataclass
class TransferEntry:
    replica: int
    source: int
    target: int
    source_host: str
    target_host: str
    values: list[str]
    bytes: int
    # True if `bytes` is that of the latest run, and False if it is the cost model's.
    measured: bool


@dataclass(repr=False)
class ClusterExplanation(Explanation):
    """`partitions` has those of every replica."""

    hosts: list[HostEntry] = field(default_factory=list)
    stages: list[StageEntry] = field(default_factory=list)
    transfers: list[TransferEntry] = field(default_factory=list)

    def __str__(self) -> str:
        names = {entry.host: entry.name for entry in self.hosts}
        replicas = len({stage.replica for stage in self.stages})
        lines = ["Cluster nodes:", *map(_host_line, self.hosts)]
        for stage in self.stages:
            if stage.replica < _MAX_REPLICAS_SHOWN:
                lines += self._stage_lines(stage, names.get(stage.host, stage.host), replicas)
        if replicas > _MAX_REPLICAS_SHOWN:
            lines.append(f"and {replicas - _MAX_REPLICAS_SHOWN} more replicas; to_dict() has all")
        first = {stage.host for stage in self.stages if not stage.replica}
        parts = [
            replace(p, host=names.get(p.host, p.host)) for p in self.partitions if p.host in first
        ]
        local = Explanation(parts, self.declined, self.control_flow, notes=self.notes)
        summary, *details = str(local).split("\n")
        return multiline(*lines, f"The first replica has {summary}", *details)

    def _stage_lines(self, stage: StageEntry, host: str, replicas: int) -> Iterator[str]:
        if not stage.stage:
            yield f"Replica {stage.replica + 1} of {replicas}:"
        size = format_bytes(stage.weight_bytes)
        yield f"  stage {stage.stage + 1} on {host}: {stage.nodes} nodes, {size} of weights"
        yield f"    why: {stage.reason}"
        for hop in self.transfers:
            if (hop.replica, hop.source) == (stage.replica, stage.stage):
                basis = "last run" if hop.measured else f"estimate; free batch size {NOMINAL_BATCH}"
                yield f"    sends {format_bytes(hop.bytes)} to stage {hop.target + 1} ({basis})"


def _host_line(entry: HostEntry) -> str:
    if entry.unused:
        return f"  {entry.name} ({entry.host}): not used: {entry.unused}"
    budget = format_bytes(entry.weight_budget or 0)
    return (
        f"  {entry.name} ({entry.host}): {entry.cpus} CPUs, {entry.gpus} GPUs, "
        f"{format_bytes(entry.weight_bytes)} of weights in a budget of {budget}; "
        + ", ".join(entry.providers)
    )


def explain(pipelines: Sequence[Pipeline], survey: Survey) -> ClusterExplanation:
    report = ClusterExplanation()
    report.hosts = [_host(node, pipelines, survey) for node in survey.nodes.values()]
    for number, pipeline in enumerate(pipelines):
        replica, planner = pipeline.replica, pipeline.spec.planner
        for at, (stage, reason) in enumerate(zip(replica.stages, replica.reasons)):
            host, local = replica.hosts[stage.owner].node, pipeline.reports[at]
            size = planner.weight_bytes_of(stage.nodes)
            report.stages.append(StageEntry(number, at, host, len(stage.nodes), size, reason))
            report.partitions += [replace(part, host=host) for part in local.partitions]
            report.declined += local.declined
            report.control_flow += [] if number else local.control_flow
        report.transfers += _transfers(number, pipeline)
        report.declined += _passed_over(pipeline)
    report.declined = list(dict.fromkeys(report.declined))
    return report


def _host(node: RayNode, pipelines: Sequence[Pipeline], survey: Survey) -> HostEntry:
    workers = [w for pipeline in pipelines for w in pipeline.workers if w.node.id == node.id]
    planner = survey.spec.planner
    capabilities = survey.capabilities(node.id)
    spare = "it is spare: the nodes left over cannot hold a replica with the same providers"
    if len(pipelines) == survey.options.max_replicas:
        spare = "max_replicas is reached"
    return HostEntry(
        node.id,
        node.name,
        node.address,
        sum(worker.reserved.cpus for worker in workers),
        sum(worker.reserved.gpus for worker in workers),
        sum(planner.weight_bytes_of(w.pipeline.replica.nodes_of(w.position)) for w in workers),
        capabilities.budget if capabilities else None,
        dict(capabilities.devices) if capabilities else {},
        None if workers else survey.obstacles.get(node.id, spare),
    )


def _transfers(number: int, pipeline: Pipeline) -> Iterator[TransferEntry]:
    replica = pipeline.replica
    for source, earlier in enumerate(replica.stages):
        for target, later in enumerate(replica.stages):
            names = [name for name in earlier.outputs if name in later.inputs]
            if names and earlier.owner != later.owner:
                measured = pipeline.sent.keys() >= set(names)
                size = sum((pipeline.sent if measured else replica.value_bytes)[n] for n in names)
                ends = replica.hosts[earlier.owner].node, replica.hosts[later.owner].node
                yield TransferEntry(number, source, target, *ends, names, size, measured)


def _passed_over(pipeline: Pipeline) -> Iterator[DeclinedEntry]:
    for position, provider, code, detail in pipeline.replica.passed_over:
        node = pipeline.spec.planner.indexed.nodes[position]
        yield DeclinedEntry(node.name or "", node.op_type, provider, detail, code)
