"""From the model's outputs for a batch to a column of results for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ortcore.errors import InvalidArgument
from ortcore.frontend import Array, Port
from ortcore_cluster.jobs.columns import SEQUENCE_OF_MAPS, Cells, column_type, tensor_column
from ortcore_cluster.jobs.compute.batch_axis import Axis
from ortcore_cluster.jobs.compute.faults import JobError
from ortcore_cluster.jobs.compute.recipe import Recipe
from ortcore_cluster.jobs.shards import ERROR

EMBEDDING = "embedding"
# As PyTorch's `normalize` has it, so that a vector of zeros stays one.
_LEAST_NORM = 1e-12
# A proof costs a second run, so it is given up where all the entries stay alike.
_MAX_PROOFS = 8


class Outputs:
    def __init__(
        self, ports: Sequence[Port], axes: Mapping[str, Axis], recipe: Recipe, fixed: int | None
    ) -> None:
        self._pool, self._normalize = recipe.pool, recipe.normalize
        self._is_embedding = bool(recipe.pool or recipe.normalize)
        # With a hook after the model, names that are not the model's choose among the hook's.
        is_the_hooks = recipe.after and not {*recipe.outputs} <= {port.name for port in ports}
        self.chosen_results = recipe.outputs if is_the_hooks else ()
        chosen = self._chosen(ports, () if is_the_hooks else recipe.outputs)
        self._ports = {port.name: port for port in chosen}
        self._axes = {name: axes[name] for name in self._ports}
        self._fixed = fixed
        # The outputs for whose sake rows run one at a time.
        self.alone = [n for n, axis in self._axes.items() if axis in (Axis.UNKNOWN, Axis.NONE)]
        if self.alone and fixed not in (None, 1):
            raise _not_by_row(self.alone[0], self._ports[self.alone[0]].shape)
        self.unproven = {name for name, axis in self._axes.items() if axis is Axis.UNPROVEN}
        self._proofs = 0
        # For rows that have no results. What the user's function returns is not known yet.
        self.types = {} if recipe.after else self._column_types()

    def _chosen(self, ports: Sequence[Port], names: Sequence[str]) -> Sequence[Port]:
        by_name = {port.name: port for port in ports}
        names = [n for n in names if n in by_name or not (n == EMBEDDING and self._is_embedding)]
        if unknown := [name for name in names if name not in by_name]:
            raise InvalidArgument(f"The model has no output {unknown[0]!r}, but {list(by_name)}.")
        ports = [by_name[name] for name in names] or ports
        if not self._is_embedding:
            return ports
        rank = 3 if self._pool else 2
        fitting = [p for p in ports if p.dtype and (p.shape is None or len(p.shape) == rank)]
        if not fitting:
            shapes = ", ".join(f"{port.name} {list(port.shape or ())}" for port in ports)
            need = "--pool needs a vector for each token" if self._pool else "Add --pool"
            raise InvalidArgument(f"No output has {rank} axes: the model gives {shapes}. {need}.")
        return fitting[:1]

    def _column_types(self) -> dict[str, pa.DataType]:
        if self._is_embedding:
            return {EMBEDDING: pa.list_(pa.float32())}
        kinds = {}
        for name, port in self._ports.items():
            is_real_tensor = port.dtype is not None and port.dtype.kind != "c"
            if port.type and not (is_real_tensor or SEQUENCE_OF_MAPS.fullmatch(port.type)):
                raise InvalidArgument(
                    f"Output {name!r} is {port.type}, which a job cannot store. Choose the others "
                    "with --outputs."
                )
            if name == ERROR:
                raise InvalidArgument(f"The model has an output {ERROR!r}, as a job itself has.")
            rank = None if port.shape is None else len(port.shape) - (not self._is_whole(name))
            kinds[name] = column_type(port, rank)
        return kinds

    def _is_whole(self, name: str) -> bool:
        return self._axes[name] is Axis.NONE and (self._ports[name].shape or ())[:1] != (1,)

    def split(self, outputs: Mapping[str, Any], count: int, mask: Array | None) -> dict[str, Cells]:
        """For each result, a cell for each of `count` rows. They share no memory with `outputs`."""
        results: dict[str, Cells] = {}
        for name in self._ports:
            value = outputs[name]
            if self._is_whole(name):
                value = np.asarray(value)[None]
            shape = (len(value),) if isinstance(value, list) else np.shape(value)
            if shape[:1] != (self._fixed or count,):
                raise _not_by_row(name, shape)
            if self._is_embedding:
                return {EMBEDDING: self._embedding(name, value[:count], mask)}
            results[name] = value[:count] if isinstance(value, list) else np.array(value[:count])
        return results

    def _embedding(self, name: str, vectors: Array, mask: Array | None) -> Array:
        is_masked_amiss = mask is not None and mask.shape != vectors.shape[:2]
        if vectors.ndim != (3 if self._pool else 2) or is_masked_amiss:
            raise JobError(f"Output {name!r} of shape {list(vectors.shape)} cannot be embedded.")
        if self._pool == "cls":
            vectors = vectors[:, 0]
        elif self._pool == "mean":
            mask = np.ones(vectors.shape[:2], bool) if mask is None else mask
            sums = vectors.sum(axis=1, dtype=np.float64, where=mask[..., None])
            vectors = sums / np.maximum(mask.sum(axis=1, keepdims=True), 1)
        if self._normalize:
            norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
            vectors = vectors / np.maximum(norms, _LEAST_NORM)
        return vectors.astype(np.float32)

    def column(self, name: str, cells: Cells) -> pa.Array:
        if isinstance(cells, np.ndarray):
            return tensor_column(cells)
        return pa.array(cells, self.types[name])

    def prove(
        self, feed: Mapping[str, Array], outputs: Mapping[str, Any], run: Callable[..., Any]
    ) -> None:
        """With the batch's last row moved to the front, an output's last entry must move too."""
        rotated = run({name: np.roll(array, 1, axis=0) for name, array in feed.items()})
        self._proofs += 1
        for name in sorted(self.unproven):
            expected = np.roll(np.asarray(outputs[name]), 1, axis=0)
            if not _is_near(np.asarray(rotated[name]), expected):
                raise _not_by_row(name, expected.shape)
            # Where all the entries are alike, nothing has been shown.
            if self._proofs >= _MAX_PROOFS or not _is_near(np.asarray(outputs[name]), expected):
                self.unproven.remove(name)


def _is_near(found: Array, expected: Array) -> bool:
    """A row's last digits may depend on its place in a batch, and so may a close decision."""
    if found.shape != expected.shape:
        return False
    if "float" not in found.dtype.name:
        return bool(np.mean(found == expected) > 0.9) or not found.size
    found, expected = (np.nan_to_num(a.astype(np.float32)).astype(float) for a in (found, expected))
    spread, size = np.linalg.norm(expected - expected.mean()), np.linalg.norm(expected)
    return bool(np.linalg.norm(found - expected) <= 1e-2 * spread + 1e-3 * size)


def _not_by_row(name: str, shape: Sequence[Any] | None) -> JobError:
    return JobError(
        f"Output {name!r} has shape {list(shape or ())}, and its first axis is not that of the "
        "rows. Leave it out with --outputs, or export the model with that shape declared and its "
        "batch size free or 1."
    )
