"""The user's choices of what a job does with each row, besides the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortcore.errors import InvalidArgument
from ortcore_cluster.jobs.compute.hooks import Hook
from ortcore_cluster.jobs.storage import PathLike

POOLS = ("mean", "cls")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`run_job` explains the fields."""

    bind: Mapping[str, Sequence[str]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    keep: Sequence[str] = ()
    text: str | None = None
    tokenizer: "PathLike | None" = None
    max_length: int | None = None
    pool: str | None = None
    normalize: bool = False
    before: Hook | None = None
    after: Hook | None = None

    def __post_init__(self) -> None:
        if (self.text is None) != (self.tokenizer is None):
            raise InvalidArgument("--text and --tokenizer go together: a column and its tokenizer.")
        if self.max_length is not None and (self.text is None or self.max_length < 1):
            raise InvalidArgument("--max-length needs --text, and must be at least 1.")
        if self.pool not in (None, *POOLS):
            raise InvalidArgument(f"The pooling is {self.pool!r}, but must be one of {POOLS}.")
        if empty := [name for name, columns in self.bind.items() if not columns]:
            raise InvalidArgument(f"The input {empty[0]!r} is bound to no column.")
