"""What the readers of all formats have in common."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from ortcore.errors import InvalidArgument
from ortcore_cluster.jobs.columns import Cells
from ortcore_cluster.jobs.storage import Location

# A reader holds about this much at a time.
CHUNK_ROWS, CHUNK_BYTES = 256, 2**20
# Of a CSV file, and of the keys of JSON objects that become columns or fields.
MAX_COLUMNS = 20_000


class BadFile(InvalidArgument):
    """An input file cannot be used."""


@dataclass(frozen=True)
class Request:
    """What a job asks of each input file. Names are spelled as the job spells them."""

    # The columns that are read, as opposed to passed through.
    read: tuple[str, ...]
    # Those of them that hold numbers, and those that are written to the output too.
    numeric: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()
    # False if the user's own function may supply them.
    is_required: bool = True
    encoding: str | None = None


@dataclass(frozen=True)
class Rows:
    """Consecutive rows."""

    count: int
    # The columns that are read, and those that pass through. A column may be among both.
    cells: Mapping[str, Cells]
    columns: Mapping[str, pa.Array]
    # Why some rows could not be read, by position.
    faults: Mapping[int, str] = field(default_factory=dict)


class Mark(NamedTuple):
    """A place in a file from which reading can start."""

    row: int = 0
    position: Any = None


class Chunk(NamedTuple):
    """A few consecutive rows, in a form of the source's own that can be sliced."""

    first: int
    data: Any
    # About as many bytes as the rows take in memory.
    size: int
    # At or before the first row.
    mark: Mark


@dataclass
class Contents:
    """What reading all of a file shows."""

    # The columns that pass through.
    schema: pa.Schema
    # What else the source must know to decode rows.
    settings: Any = None
    faults: int = 0
    first_fault: str = ""
    # For the columns with categoricals: the categories, and how many their codes can tell apart.
    categories: dict[str, tuple[set[Any], int]] = field(default_factory=dict)
    # What pandas noted of the data frame that it saved.
    pandas: Mapping[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)

    def count_faults(self, faults: Sequence[str]) -> None:
        self.faults += len(faults)
        self.first_fault = self.first_fault or next(iter(faults), "")


class Source(ABC):
    """One open file. The constructor checks what its first bytes can show."""

    # Whether the names of all its columns count in any letter case, or just those that are read.
    ignores_case = False

    def __init__(self, file: Location, request: Request, contents: Contents | None) -> None:
        """`contents` is what `describe` gave, unless this source is to find that out."""
        self.file = file
        self.request = request
        self.contents = contents
        # The file's name for each column that is read.
        self.read: dict[str, str] = {}
        self._unwritten: set[str] = set()

    @abstractmethod
    def chunks(self, mark: Mark) -> Iterator[Chunk]:
        """All rows from the mark on. Each call ends the iteration before it."""

    @abstractmethod
    def describe(self, chunks: Iterable[Chunk]) -> Contents:
        """Given all of the file's chunks."""

    @abstractmethod
    def decode(self, data: Any, as_text: Collection[str]) -> Rows:
        """Columns have the types that `describe` gave. Those in `as_text` may be text already."""

    @abstractmethod
    def close(self) -> None: ...

    def fault(self, message: str) -> BadFile:
        return bad_file(self.file, message)

    def passes(self, name: str) -> bool:
        """Whether the file's column of this name is written to the output."""
        return name not in self._unwritten

    def find_columns(self, names: Sequence[str], *, has_rows: bool = True) -> None:
        """A name matches itself, or else the one column that differs from it only in case."""
        alike: dict[str, list[str]] = {}
        for name in names:
            alike.setdefault(folded(name), []).append(name)
        for wanted in self.request.read:
            found = alike.get(folded(wanted), [])
            exact = [name for name in found if name == wanted]
            found = exact or [name for name in found if name not in self.request.read]
            if len(found) > 1:
                raise self.fault(f"has more than one column that could be {wanted!r}: {found}")
            if found:
                self.read[wanted] = found[0]
        kept = {folded(name) for name in self.request.kept}
        self._unwritten = {name for name in self.read.values() if folded(name) not in kept}
        missing = [name for name in self.request.read if name not in self.read]
        if missing and has_rows and self.request.is_required:
            raise self.fault(
                f"lacks the columns {missing}. It has {abridged(names)}; --bind feeds an input "
                "from a column of another name, and a glob leaves a file out"
            )


def bad_file(file: Location, message: str) -> BadFile:
    return BadFile(f"Input file {str(file)!r} {message.rstrip('.')}.")


def folded(name: str) -> str:
    """Without what people do not see: letter case, spaces around it, how accents are stored."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def abridged(names: Sequence[str], most: int = 30) -> str:
    shown = [name[:60] for name in names[:most]]
    return f"{shown} and {len(names) - most} more" if len(names) > most else str(shown)
