"""An adapter for `ray.data.Dataset.map_batches`."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ortcore import InferenceSession, SessionOptions
from ortcore.frontend import Source, Value
from ortcore_cluster.jobs.columns import Cells, cells_of, column_of
from ortcore_cluster.jobs.compute.plan import Plan
from ortcore_cluster.jobs.compute.recipe import Recipe
from ortcore_cluster.jobs.compute.results import Results
from ortcore_cluster.jobs.compute.window import Window
from ortcore_cluster.jobs.inputs.source import Rows
from ortcore_cluster.options import DEFAULT_BATCH_SIZE
from ortcore_cluster.spec import SessionSpec


class BatchPredictor:
    """Gives each row what a job would: its other columns, the model's outputs, and `error`.

    Each of Ray Data's actors opens a local session, so pass the model as bytes unless every node
    has the file.
    """

    def __init__(
        self,
        model: Source,
        providers: Sequence[Any] | None = None,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        sess_options: SessionOptions | None = None,
    ) -> None:
        spec = SessionSpec(model, providers, sess_options)
        self._plan = Plan(spec.model, spec.planner.context, Recipe(), batch_size)
        self._session = InferenceSession(model, sess_options, providers)
        self._outputs = [port.name for port in spec.model.outputs]

    def __call__(self, batch: Any) -> pa.Table:
        """Takes a batch in any of Ray Data's formats: NumPy, PyArrow or pandas."""
        rows = self._rows(batch)
        schema = pa.schema({name: column.type for name, column in rows.columns.items()})
        everything = range(rows.count)
        results = Results(rows, schema, self._plan.outputs.types, [everything])
        with contextlib.closing(results):
            for _ in Window(self._plan, self._run, rows, results).calls():
                pass
            return results.table(everything)

    def _run(self, feed: Mapping[str, Value]) -> Mapping[str, Value]:
        return dict(zip(self._outputs, self._session.run(None, feed)))

    def _rows(self, batch: Any) -> Rows:
        inputs = self._plan.feeds.columns
        names = batch.schema.names if isinstance(batch, pa.Table) else list(batch)
        self._session._engine.checker.check_required(dict.fromkeys(names))
        if not isinstance(batch, pa.Table | Mapping):
            batch = {name: batch[name].to_numpy() for name in names}
        cells: dict[str, Cells] = {
            name: cells_of(column_of(batch[name])) if isinstance(batch, pa.Table) else batch[name]
            for name in inputs
        }
        others = {name: column_of(batch[name]) for name in names if name not in inputs}
        return Rows(len(cells[inputs[0]]), cells, others)
