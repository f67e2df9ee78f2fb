"""What a job reports at its end."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class NodeSummary:
    """A row counts for every node that ran a stage of it."""

    host: str
    name: str
    rows: int = 0
    batches: int = 0
    busy_seconds: float = 0


@dataclass
class JobSummary:
    output: str
    # All of the folder's rows, and those of them that have an error.
    rows: int
    errors: int
    # The rows that an earlier run had finished.
    resumed: int
    shards: int
    # From the start of the first batch to the end of the last write.
    seconds: float
    nodes: list[NodeSummary] = field(default_factory=list)

    @property
    def rows_per_second(self) -> float:
        return (self.rows - self.resumed) / self.seconds if self.seconds else 0

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "rows_per_second": self.rows_per_second}
