"""Where a run's time goes, from a trace."""

from collections import Counter
from dataclasses import dataclass

from ortcore.frontend import Event, Explanation, Profiler
from ortcore_cli.tools.memory import MemoryProfile, measure_memory
from ortcore_cli.tools.setup import Feed, Setup, run_feeds, warm_up

_RUNS = 5


@dataclass(frozen=True)
class Cost:
    name: str
    op_type: str
    provider: str
    milliseconds: float
    share: float


@dataclass(frozen=True)
class Measurements:
    """Times are for one run, and the lists start with the largest."""

    run_milliseconds: float
    nodes: list[Cost]
    operators: list[Cost]
    # By the name of the partition's first node.
    partitions: dict[str, float]
    memory: MemoryProfile
    explanation: Explanation
    events: list[Event]


def measure(setup: Setup, feed: Feed) -> Measurements:
    profiler = Profiler()
    with setup.with_settings(profiler=profiler).open() as engine:
        warm_up(engine, feed)
        compilations = [event for event in profiler.take() if event["cat"] == "Compile"]
        for _ in range(_RUNS):
            run_feeds(engine, feed)
        events = profiler.take()
        profiler.active = False
        memory, explanation = measure_memory(engine, feed), engine.explain()

    total = sum(event["dur"] for event in events if event["name"] == "model_run") or 1
    nodes, operators = Counter[tuple[str, str, str]](), Counter[tuple[str, str, str]]()
    partitions = Counter[str]()
    for event in events:
        if event["cat"] == "Node":
            op_type, provider = event["args"]["op_name"], event["args"]["provider"]
            nodes[event["name"].removesuffix("_kernel_time"), op_type, provider] += event["dur"]
            operators[op_type, op_type, provider] += event["dur"]
        elif event["cat"] == "Partition":
            partitions[event["name"].removesuffix("_partition")] += event["dur"]

    def milliseconds(microseconds: int) -> float:
        return microseconds / _RUNS / 1e3

    by_node, by_operator = (
        [Cost(*key, milliseconds(spent), spent / total) for key, spent in counts.most_common()]
        for counts in (nodes, operators)
    )
    by_partition = {name: milliseconds(spent) for name, spent in partitions.items()}
    trace = compilations + events
    return Measurements(
        milliseconds(total), by_node, by_operator, by_partition, memory, explanation, trace
    )
