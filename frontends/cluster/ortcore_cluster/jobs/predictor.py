"""An adapter for `ray.data.Dataset.map_batches`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from ortcore import InferenceSession, SessionOptions
from ortcore.errors import Fail, InvalidArgument, RuntimeException
from ortcore.frontend import Array, Source
from ortcore_cluster.jobs.columns import python_column, tensor_column
from ortcore_cluster.jobs.parquet import block_of
from ortcore_cluster.jobs.shard import Shard
from ortcore_cluster.jobs.signature import Signature
from ortcore_cluster.jobs.source import Block
from ortcore_cluster.options import DEFAULT_BATCH_SIZE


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
        self._session = InferenceSession(model, sess_options, providers)
        self._signature = Signature(self._session._engine.model, batch_size)

    def __call__(self, batch: Any) -> pa.Table:
        """Takes a batch in any of Ray Data's formats: NumPy, PyArrow or pandas."""
        block = self._block(batch)
        shard = Shard(self._signature, 0)
        shard.extend(block, block.count)
        batches = shard.batches()
        while batches:
            rows = batches.pop()
            try:
                outputs = self._session.run(None, rows.feed())
            except (InvalidArgument, Fail, RuntimeException) as error:
                batches += rows.fail(error)
            else:
                rows.succeed(dict(zip(self._signature.outputs, outputs)))
        return shard.table()

    def _block(self, batch: Any) -> Block:
        inputs = self._signature.inputs
        names = batch.schema.names if isinstance(batch, pa.Table) else list(batch)
        self._session._engine.checker.check_required(dict.fromkeys(names))
        if isinstance(batch, pa.Table):
            whole = [column.combine_chunks() for column in batch.columns]
            return block_of(pa.record_batch(whole, names), inputs)
        if not isinstance(batch, Mapping):
            batch = {name: batch[name].to_numpy() for name in names}
        others = {name: _column(batch[name]) for name in names if name not in inputs}
        return Block(0, len(batch[inputs[0]]), [batch[name] for name in inputs], others)


def _column(array: Array) -> pa.Array:
    if array.dtype.hasobject:
        return python_column([row.tolist() if hasattr(row, "tolist") else row for row in array])
    return tensor_column([array[at, ...] for at in range(len(array))], pa.null())
