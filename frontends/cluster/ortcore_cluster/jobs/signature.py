"""A model as a function of rows: stacking them into a feed, and taking its outputs apart again."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ortcore.errors import InvalidArgument, warn
from ortcore.frontend import Array, Model, Port
from ortcore_cluster.jobs.cells import BadRow, CellReader
from ortcore_cluster.jobs.columns import SEQUENCE_OF_MAPS, column_type, tensor_column

ERROR = "error"

# One array for each of the model's inputs, or the reason why the row has none.
Row: TypeAlias = tuple[Array, ...] | str


class Signature:
    def __init__(self, model: Model, batch_size: int) -> None:
        if not model.inputs:
            raise InvalidArgument("The model has no inputs, so there is nothing for rows to feed.")
        if batch_size < 1:
            raise InvalidArgument(f"The batch size is {batch_size}, but must be at least 1.")
        self._readers = [CellReader(port) for port in model.inputs]
        self.inputs = [port.name for port in model.inputs]
        self.outputs = {port.name: _checked(port) for port in model.outputs}
        first = {port.shape[0] for port in model.inputs if port.shape}
        fixed = {size for size in first if isinstance(size, int)}
        if len(fixed) > 1:
            raise InvalidArgument(
                f"A job stacks rows along each input's first axis, and this model fixes that at "
                f"different sizes: {sorted(fixed)}."
            )
        self._fixed = fixed.pop() if fixed else None
        # The outputs whose first axis is not that of the rows.
        self._whole = {n for n, port in self.outputs.items() if not self._is_by_row(port, first)}
        if self._whole and self._fixed not in (None, 1):
            raise self._not_by_row(min(self._whole), self.outputs[min(self._whole)].shape)
        if self._whole and not self._fixed and batch_size > 1:
            warn(f"Output {min(self._whole)!r} has no batch axis, so rows are run one at a time.")
        self.batch_size = self._fixed or (1 if self._whole else batch_size)

    def _is_by_row(self, port: Port, batch_axes: set[Any]) -> bool:
        if port.shape is None:
            return True
        if not port.shape:
            return False
        first, *others = port.shape
        if isinstance(first, int):
            return first == self._fixed
        if first and first in batch_axes:
            return True
        if self._fixed == 1:
            return first is None  # A named size, such as a number of detections.
        return not any(isinstance(size, str) and size in batch_axes for size in others)

    def _not_by_row(self, name: str, shape: Sequence[Any] | None) -> Exception:
        return InvalidArgument(
            f"Output {name!r} has shape {list(shape or ())}, which does not have one entry for "
            "each row of a batch. Export the model with its batch size fixed at 1."
        )

    def row(self, cells: Sequence[Any]) -> Row:
        try:
            return tuple([reader.read(cell) for reader, cell in zip(self._readers, cells)])
        except BadRow as error:
            return str(error)

    def feed(self, rows: Sequence[Row]) -> dict[str, Array]:
        """Rows of one shape. A fixed batch size is made up with copies of the last."""
        padded = [*rows, *[rows[-1]] * ((self._fixed or 0) - len(rows))]
        return {name: np.stack(cells) for name, cells in zip(self.inputs, zip(*padded))}

    def split(self, outputs: Mapping[str, Any], count: int) -> dict[str, Sequence[Any]]:
        """For each output, a value for each of `count` rows, which shares no memory with it."""
        results: dict[str, Sequence[Any]] = {}
        for name, port in self.outputs.items():
            value = outputs[name]
            if name in self._whole:
                results[name] = [np.array(value[0, ...] if _leads_with_one(port) else value)]
            elif np.shape(value)[:1] != (self._fixed or count,):
                raise self._not_by_row(name, np.shape(value))
            elif isinstance(value, list):
                results[name] = value[:count]
            else:
                copy = np.array(value)
                results[name] = [copy[at, ...] for at in range(count)]
        return results

    def column(self, name: str, values: Sequence[Any]) -> pa.Array:
        port = self.outputs[name]
        keeps_first_axis = name in self._whole and not _leads_with_one(port)
        rank = None if port.shape is None else len(port.shape) - (not keeps_first_axis)
        kind = column_type(port, rank)
        return pa.array(values, kind) if pa.types.is_map(kind) else tensor_column(values, kind)


def _leads_with_one(port: Port) -> bool:
    return (port.shape or ())[:1] == (1,)


def _checked(port: Port) -> Port:
    is_real_tensor = port.dtype is not None and port.dtype.kind != "c"
    if port.type and not (is_real_tensor or SEQUENCE_OF_MAPS.fullmatch(port.type)):
        raise InvalidArgument(f"Output {port.name!r} is {port.type}, which a job cannot store.")
    if port.name == ERROR:
        raise InvalidArgument(f"The model has an output {ERROR!r}, and a job needs that column.")
    return port
