"""What the readers of all formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from ortcore.errors import InvalidArgument

# A reader holds about this much at a time.
BLOCK_ROWS, BLOCK_BYTES = 1024, 4 * 2**20


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file."""

    first: int
    count: int
    # For each of the model's inputs, in order, a cell for each row.
    cells: Sequence[Any]
    # The columns that the model does not read.
    others: Mapping[str, pa.Array]
    # Rows that could not be read at all, by position in the block.
    faults: Mapping[int, str] = field(default_factory=dict)


class Source(ABC):
    """One file. The constructor checks it and counts its rows."""

    rows: int

    def __init__(self, path: Path, inputs: Sequence[str]) -> None:
        self.path = path
        self.inputs = inputs

    @abstractmethod
    def blocks(self, start: int) -> Iterator[Block]:
        """All rows from `start` on, and perhaps some before it."""

    def fault(self, message: str) -> InvalidArgument:
        return InvalidArgument(f"Input file {str(self.path)!r} {message}.")

    def require_inputs(self, columns: Collection[str]) -> None:
        if missing := [name for name in self.inputs if name not in columns]:
            raise self.fault(
                f"lacks the model's inputs {missing}. Columns are matched by name, and it has "
                f"{list(columns)}"
            )


def block_rows(row_bytes: float) -> int:
    return max(1, min(BLOCK_ROWS, int(BLOCK_BYTES / max(row_bytes, 1))))
