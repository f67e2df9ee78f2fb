"""The two things that are done to a window's rows: preparing them, and running the model."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from ortcore.frontend import Array, Value
from ortcore_cluster.jobs.columns import Cells, array_of, cells_of, column_of, copy_of, take
from ortcore_cluster.jobs.compute.faults import JobError, RowError
from ortcore_cluster.jobs.compute.feeds import Row
from ortcore_cluster.jobs.compute.hooks import Hook
from ortcore_cluster.jobs.compute.plan import Plan
from ortcore_cluster.jobs.compute.results import Results
from ortcore_cluster.jobs.inputs.source import Rows

RunModel: TypeAlias = Callable[[Mapping[str, Value]], Mapping[str, Value]]

# A shard has at least one row, and Arrow's lists end at 2**31 values.
MAX_ROW_BYTES = 2**30


class Stages:
    """Rows are known by their positions in the window. A stage that raises has recorded nothing."""

    def __init__(self, plan: Plan, run: RunModel, rows: Rows, results: Results) -> None:
        self._plan, self._run, self._rows, self._results = plan, run, rows, results
        # The rows that wait for the model, with the columns that the hook before it added.
        self.ready: dict[int, Row] = {}
        self._added: dict[int, dict[str, Any]] = {}
        # Of the feeds that this hook has made.
        self.ready_bytes = 0

    def forget_ready(self) -> None:
        self.ready, self._added, self.ready_bytes = {}, {}, 0

    def prepare(self, rows: Sequence[int]) -> None:
        cells = {name: take(column, rows) for name, column in self._rows.cells.items()}
        if hook := self._plan.recipe.before:
            prepared = self._prepared_by(hook, cells, rows)
        else:
            prepared = self._plan.feeds.rows(cells)
        for at, row in zip(rows, prepared):
            if isinstance(row, str):
                self._results.fail(at, row)
                continue
            self.ready[at] = row
            if row.is_truncated:
                self._results.truncated.add(at)
            if hook:
                self.ready_bytes += sum(array.nbytes for array in row.arrays)

    def _prepared_by(
        self, hook: Hook, cells: Mapping[str, Cells], rows: Sequence[int]
    ) -> list[Row | str]:
        feeds = self._plan.feeds
        given = self._input_columns(rows)
        changed, untouched = hook(given, len(rows))
        made = {name: copy_of(column) for name, column in changed.items()}
        if missing := [name for name in feeds.columns if name not in cells and name not in made]:
            raise JobError(f"{hook} returned {[*made]}, and the job needs {missing}.")
        prepared = feeds.rows({**cells, **made})
        added = [name for name in made if self._is_written(name)]
        self._record(rows, {name: column_of(changed[name]) for name in added}, untouched)
        for number, at in enumerate(rows):
            self._added[at] = {name: made[name][number] for name in added}
        return prepared

    def _is_written(self, name: str) -> bool:
        """Of the columns that the hook before the model makes, those that the model ignores."""
        is_kept = name in self._plan.recipe.keep or name == self._plan.recipe.text
        return name not in self._plan.feeds.columns or (is_kept and name not in self._rows.columns)

    def infer(self, rows: Sequence[int]) -> None:
        feeds, outputs = self._plan.feeds, self._plan.outputs
        batch = [self.ready[at] for at in rows]
        feed = feeds.stack(batch)
        found = self._run(feed)
        mask = feeds.mask(batch, feed) if self._plan.recipe.pool else None
        cells = outputs.split(found, len(rows), mask)
        if outputs.unproven and len(rows) > 1:
            outputs.prove(feed, found, self._run)
        if hook := self._plan.recipe.after:
            self._finish_with(hook, rows, feed, cells)
        else:
            self._record(rows, {name: outputs.column(name, each) for name, each in cells.items()})

    def _finish_with(
        self, hook: Hook, rows: Sequence[int], feed: Mapping[str, Array], cells: Mapping[str, Cells]
    ) -> None:
        added = {
            name: array_of([self._added[at].get(name) for at in rows])
            for name in self._added.get(rows[0], ())
        }
        fed = {name: array[: len(rows)].copy() for name, array in feed.items()}
        results = {name: array_of(column) for name, column in cells.items()}
        changed, untouched = hook(fed | self._input_columns(rows) | added, len(rows), results)
        chosen = self._plan.outputs.chosen_results or changed
        if missing := [name for name in chosen if name not in changed]:
            raise JobError(f"{hook} returned {[*changed]}, and --outputs names {missing}.")
        columns = {name: column_of(changed[name]) for name in chosen}
        self._record(rows, columns, untouched - added.keys())

    def _record(
        self, rows: Sequence[int], columns: Mapping[str, pa.Array], untouched: Collection[str] = ()
    ) -> None:
        if sum(column.nbytes for column in columns.values()) > MAX_ROW_BYTES * len(rows):
            raise RowError(f"The row's results pass the limit of {MAX_ROW_BYTES:,} bytes.")
        self._results.add(rows, columns)
        for name in self._rows.columns.keys() & untouched:
            self._results.echo(name, rows)

    @functools.cached_property
    def _input_cells(self) -> dict[str, Cells]:
        passing = {name: cells_of(column) for name, column in self._rows.columns.items()}
        return {**passing, **self._rows.cells}

    def _input_columns(self, rows: Sequence[int]) -> dict[str, Array]:
        return {name: array_of(take(cells, rows)) for name, cells in self._input_cells.items()}
