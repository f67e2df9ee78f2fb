"""Which windows are left, and which worker gets which."""

import bisect
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from ortcore_cluster.jobs.compute.window import Call


@dataclass
class Todo:
    """A window of which some rows are in no shard yet."""

    rows: range
    missing: list[range]
    # How many workers were lost with it, and in which calls, where that is known.
    losses: int = 0
    deaths: Counter[Call | None] = field(default_factory=Counter)

    def done(self, rows: range) -> None:
        """Shards come in order."""
        rest = range(rows.stop, self.missing[0].stop)
        self.missing[:1] = [rest] if rest else []


def todos(windows: Iterable[range], missing: Sequence[range]) -> list[Todo]:
    found = []
    for window in windows:
        start = bisect.bisect_right(missing, window.start, key=lambda gap: gap.stop)
        stop = bisect.bisect_left(missing, window.stop, key=lambda gap: gap.start)
        gaps = [
            range(max(gap.start, window.start), min(gap.stop, window.stop))
            for gap in missing[start:stop]
        ]
        found += [Todo(window, gaps)] if gaps else []
    return found


class Schedule:
    """Gives each reader consecutive windows: skipping through a file may cost as much as reading.

    A reader that has none left takes the second half of the longest run that another has.
    """

    def __init__(self, windows: Iterable[Todo]) -> None:
        self._unowned: list[deque[Todo]] = []
        self._owned: dict[Hashable, deque[Todo]] = {}
        self.left = 0
        self.put_back(windows)

    def put_back(self, windows: Iterable[Todo]) -> None:
        if run := deque(windows):
            self.left += len(run)
            bisect.insort(self._unowned, run, key=lambda run: run[0].rows.start)

    def release(self, reader: Hashable) -> None:
        run = self._owned.pop(reader, deque())
        self.left -= len(run)
        self.put_back(run)

    def take(self, reader: Hashable, least: int, most: int) -> list[Todo]:
        """Within these counts, half of the reader's run, so that others can take over the rest."""
        if not self.left:
            return []
        if not self._owned.get(reader):
            self._owned[reader] = self._unowned.pop(0) if self._unowned else self._split()
        run = self._owned[reader]
        taken = [run.popleft() for _ in range(min(most, max(len(run) // 2, least), len(run)))]
        self.left -= len(taken)
        return taken

    def _split(self) -> deque[Todo]:
        longest = max(self._owned.values(), key=len)
        return deque(reversed([longest.pop() for _ in range(max(len(longest) // 2, 1))]))
