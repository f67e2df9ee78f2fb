"""How much of a cluster a session takes, and how long it waits for it."""

from dataclasses import dataclass, fields

from ortcore.errors import InvalidArgument

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    # CPUs to reserve on each node that is used. None takes all that are free.
    cpus_per_node: int | None = None
    # Divides a node among actors, each with this many CPUs and a share of the weight budget.
    cpus_per_actor: int | None = None
    # Copies of the model to run. None makes as many as the nodes can hold.
    max_replicas: int | None = None
    # Seconds to wait for CPUs or GPUs that other programs hold.
    resource_timeout: float = 30
    # Seconds for a node to answer a question, or to start an actor.
    start_timeout: float = 120
    # Seconds for an actor to compile its stages or to answer a batch. Then it counts as dead.
    run_timeout: float = 600

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not value > 0:
                raise InvalidArgument(f"{field.name} is {value!r}, but must be above 0.")
