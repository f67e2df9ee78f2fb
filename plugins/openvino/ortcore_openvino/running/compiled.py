"""A compiled model, and its form as bytes."""

import contextlib
import dataclasses
import io
import json
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ortcore.plugin import Array, release_pages
from ortcore_openvino.building.checks import Conditions

# Of the bytes below. Saved models hold them, so a new version must go on reading the old.
FORMAT_VERSION = 1

Label: TypeAlias = tuple[str, str, int]

_TRAILER = struct.Struct("<QI")
_RELEASE_FROM_BYTES, _SWEEP_SECONDS = 2**24, 0.004


@dataclass(frozen=True)
class Manifest:
    """What is stored beside OpenVINO's own data, and is needed to call the model."""

    # The partition's inputs that the model takes, by position.
    inputs: list[int]
    # The names of the weights that it takes after those.
    tables: list[str]
    conditions: Conditions
    # The properties that it needs of OpenVINO's CPU device.
    properties: dict[str, Any]
    # OpenVINO's nodes are named "<position here>/...". See `profile.labels`.
    nodes: list[Label]
    notes: list[str]
    # Roughly what the compiled model holds apart from the weights that it shares.
    own_bytes: int


@dataclass(frozen=True)
class CompiledModel:
    model: Any
    # Compiles or imports the model anew.
    reload: Callable[[], Any]
    manifest: Manifest
    # Memory that the model reads weights from without holding it.
    backing: Any = None
    # The arrays of the manifest's tables.
    table_arrays: Sequence[Array] = ()
    # What OpenVINO repacks its weights from: the graph's, or the blob that was imported.
    sources: Sequence[Array] = ()

    def to_bytes(self) -> memoryview:
        """OpenVINO's blob comes first, so that a mapped file keeps its alignment."""
        stream = io.BytesIO()
        self.model.export_model(stream)
        size = stream.seek(0, io.SEEK_END)
        stream.write(json.dumps(dataclasses.asdict(self.manifest)).encode())
        stream.write(_TRAILER.pack(size, FORMAT_VERSION))
        return stream.getbuffer()


def read_manifest(data: bytes | memoryview) -> tuple[Manifest, int]:
    """The manifest, and the size of OpenVINO's blob. Raises ValueError for another format."""
    try:
        size, version = _TRAILER.unpack(data[-_TRAILER.size :])
        if version != FORMAT_VERSION:
            raise ValueError(f"it has format {version}, and this plugin reads {FORMAT_VERSION}")
        fields = json.loads(bytes(data[size : -_TRAILER.size]))
        fields.pop("wants_shapes", None)  # Saved models may have it.
        return Manifest(**{**fields, "conditions": Conditions(**fields["conditions"])}), size
    except (struct.error, KeyError, TypeError) as error:
        raise ValueError(f"its manifest cannot be read: {error}") from None


@contextlib.contextmanager
def releasing(sources: Sequence[Array]) -> Iterator[None]:
    """While OpenVINO repacks mapped weights, give back the pages that it has been through.

    It packs some as it compiles and the rest at the first call. Otherwise each would be resident
    twice.
    """
    sources = [array for array in sources if array.nbytes >= _RELEASE_FROM_BYTES // 16]
    if sum(array.nbytes for array in sources) < _RELEASE_FROM_BYTES:
        yield
        return
    done = threading.Event()

    def sweep() -> None:
        while not done.wait(_SWEEP_SECONDS):
            release_pages(sources)
        release_pages(sources)

    sweeper = threading.Thread(target=sweep, name="ortcore-openvino-pages")
    sweeper.start()
    try:
        yield
    finally:
        done.set()
        sweeper.join()
