"""A model's external data, read in one go when the first tensor needs it."""

import contextlib
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import onnx

from ortcore.contract.cache import BlobCache
from ortcore.contract.errors import InvalidGraph, OrtcoreError
from ortcore.contract.types import Array
from ortcore.graph.files import DataFile, ExternalFiles
from ortcore.graph.storage import Piece, read_weights
from ortcore.graph.types import raw_size


class _Place(NamedTuple):
    file: DataFile
    start: int
    stop: int


class ExternalData:
    """The first request reads all the `tensors` too: only their bytes, and each byte once."""

    def __init__(
        self,
        files: ExternalFiles,
        tensors: Iterable[onnx.TensorProto] = (),
        cache: BlobCache | None = None,
    ) -> None:
        self._files = files
        self._unread = iter(tensors)
        self._cache = cache
        self._read: dict[_Place, Array] = {}

    def of(self, tensor: onnx.TensorProto) -> Array:
        """The tensor's raw data. Raises ValueError if its entries do not fit its shape."""
        location = _entries(tensor).get("location", "")
        if (given := self._files.in_memory(location)) is not None:
            return given[slice(*_bounds(tensor, given.size))]
        if (place := self._place(tensor)) not in self._read:
            self._read_places([place, *self._unread_places()])
        return self._read[place]

    def _place(self, tensor: onnx.TensorProto) -> _Place:
        file = self._files.file(_entries(tensor).get("location", ""))
        return _Place(file, *_bounds(tensor, file.size))

    def _unread_places(self) -> Iterator[_Place]:
        for tensor in self._unread:
            # A fault is reported when the tensor is asked for, which it may never be.
            with contextlib.suppress(OrtcoreError, ValueError, TypeError):
                if self._files.in_memory(_entries(tensor).get("location", "")) is None:
                    yield self._place(tensor)

    def _read_places(self, places: Iterable[_Place]) -> None:
        by_file: dict[DataFile, set[_Place]] = {}
        for place in places:
            by_file.setdefault(place.file, set()).add(place)
        groups = [group for shared in by_file.values() for group in _overlapping(shared)]
        pieces = [
            Piece(whole.file.read, whole.start, whole.stop - whole.start) for whole, _ in groups
        ]
        for (whole, members), data in zip(groups, read_weights(pieces, self._cache)):
            for place in members:
                self._read[place] = data[place.start - whole.start : place.stop - whole.start]


def _overlapping(places: Iterable[_Place]) -> list[tuple[_Place, list[_Place]]]:
    """Places of one file that share bytes, as tied weights do, with the range that they cover."""
    groups: list[tuple[_Place, list[_Place]]] = []
    for place in sorted(places):
        joins_last = groups and place.start < groups[-1][0].stop
        whole, members = groups.pop() if joins_last else (place, [])
        members.append(place)
        groups.append((whole._replace(stop=max(whole.stop, place.stop)), members))
    return groups


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in tensor.external_data}


def _bounds(tensor: onnx.TensorProto, size: int) -> tuple[int, int]:
    entries, needed = _entries(tensor), raw_size(tensor)
    offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
    if offset < 0 or length < 0 or offset + length > size:
        raise InvalidGraph(
            f"External data file {entries.get('location')!r} is too short: tensor {tensor.name!r} "
            f"needs bytes {offset} to {offset + length}, and it has {size}."
        )
    if length != needed:
        raise ValueError(f"it has {length} bytes and needs {needed}")
    return offset, offset + length


def external_tensors(
    model: onnx.ModelProto, replaced: Container[str]
) -> Iterator[onnx.TensorProto]:
    """Those of every graph and function, but for the `replaced` initializers of the outermost."""
    for tensor in (
        *(tensor for tensor in model.graph.initializer if tensor.name not in replaced),
        *_in_nodes(model.graph.node),
        *(tensor for function in model.functions for tensor in _in_nodes(function.node)),
    ):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield tensor


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.type == attribute.TENSOR:
            yield attribute.t
        elif attribute.type == attribute.GRAPH:
            yield from attribute.g.initializer
            yield from _in_nodes(attribute.g.node)
