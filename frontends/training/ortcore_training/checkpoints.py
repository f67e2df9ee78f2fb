"""The checkpoint file: safetensors, with the rest of the state as JSON in its metadata."""

import json
import os
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy the names of its types.
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from ortcore.errors import Fail, NoSuchFile, OrtcoreError
from ortcore.frontend import Array, Misuse
from ortcore_training.models.layout import KEY, REGENERATE

VERSION = 1
DEFAULT_LEARNING_RATE = 0.001

_CHECKSUM = "ortcore.checksum"
# Parameters go under their own names, so that other tools can read them.
_PREFIXES = {"weights": "", "moments": "ortcore.optimizer/", "gradients": "ortcore.gradient/"}
_ONNX_RUNTIME_MARK = b"ODTC"
_ALIGNMENT = 64


class BadCheckpoint(Misuse):
    """The file is not a checkpoint that this ortcore can read."""


class Entry(NamedTuple):
    """One parameter, without its values."""

    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool
    # It is a constant of the models too, so it cannot be changed.
    is_constant: bool = False


@dataclass(kw_only=True)
class Progress:
    # Of the random numbers, and how many training calls have drawn some.
    seed: int = 0
    calls: int = 0
    steps: int = 0
    learning_rate: float = DEFAULT_LEARNING_RATE


@dataclass(kw_only=True)
class Checkpoint:
    parameters: dict[str, Entry]
    # A nominal checkpoint has none.
    weights: dict[str, Array] = field(default_factory=dict)
    moments: dict[str, Array] = field(default_factory=dict)
    # Those that have been accumulated for a step which has not been taken yet.
    gradients: dict[str, Array] = field(default_factory=dict)
    properties: dict[str, int | float | str] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Starts on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _aligned_copy(array: Array) -> Array:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def _stored(array: Array) -> Array:
    """Types that NumPy lacks, such as int4, are stored as their bits."""
    is_builtin = array.dtype.isbuiltin != 2
    return np.require(array if is_builtin else array.view(f"u{array.itemsize}"), None, "C")


def _checksum(header: str, tensors: dict[str, Array]) -> str:
    digest = xxhash.xxh3_128(header.encode())
    for name, array in sorted(tensors.items()):
        digest.update(ascii((name, array.shape, array.dtype.name)).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def save(checkpoint: Checkpoint, uri: str | os.PathLike[str]) -> None:
    """An older file at that place is replaced only once the new one is whole, and on the disk."""
    path = Path(uri).resolve()
    groups = {group: getattr(checkpoint, group) for group in _PREFIXES}
    tensors = {_PREFIXES[g] + name: _stored(x) for g in groups for name, x in groups[g].items()}
    header = json.dumps(
        {
            "version": VERSION,
            "parameters": {name: e._asdict() for name, e in checkpoint.parameters.items()},
            "properties": checkpoint.properties,
            "progress": asdict(checkpoint.progress),
            **{group: list(arrays) for group, arrays in groups.items()},
        }
    )
    metadata = {KEY: header, _CHECKSUM: _checksum(header, tensors)}
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        # The library makes its file private, whatever the umask says.
        partial.touch()
        usual_mode = partial.stat().st_mode
        safetensors.numpy.save_file(tensors, partial, metadata)
        partial.chmod(usual_mode)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise Fail(f"The checkpoint cannot be written to {os.fspath(uri)!r}: {error}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def load(uri: str | os.PathLike[str]) -> Checkpoint:
    subject = f"The checkpoint {os.fspath(uri)!r}"
    try:
        with open(uri, "rb") as file:
            start = file.read(8)
    except OSError as error:
        raise NoSuchFile(f"{subject} cannot be read: {error.strerror}.") from None
    if start[4:] == _ONNX_RUNTIME_MARK:
        raise BadCheckpoint(f"{subject} is in ONNX Runtime's own format. {REGENERATE}")
    try:
        with safetensors.safe_open(uri, "np", backend="pread") as opened:
            return _read(opened, subject)
    except OrtcoreError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
        raise BadCheckpoint(
            f"{subject} is damaged, or is not a checkpoint ({error}). Use an earlier one, or "
            "generate the artifacts again."
        ) from None


def _read(opened: Any, subject: str) -> Checkpoint:
    metadata = opened.metadata() or {}
    if KEY not in metadata:
        raise BadCheckpoint(
            f"{subject} is a safetensors file that ortcore did not write. Load the checkpoint from "
            "generate_artifacts, and assign these tensors to its `parameters`."
        )
    header = json.loads(metadata[KEY])
    if header["version"] > VERSION:
        raise BadCheckpoint(
            f"{subject} has format version {header['version']}, and this ortcore reads up to "
            f"{VERSION}. Upgrade ortcore."
        )
    names = opened.keys()
    tensors = {name: _aligned_copy(opened.get_tensor(name)) for name in names}
    if _checksum(metadata[KEY], tensors) != metadata[_CHECKSUM]:
        raise ValueError("its checksum is wrong")
    groups = {g: {name: tensors[_PREFIXES[g] + name] for name in header[g]} for g in _PREFIXES}
    entries = {
        n: Entry(**e | {"shape": tuple(e["shape"])}) for n, e in header["parameters"].items()
    }
    weights = {name: x.view(entries[name].dtype) for name, x in groups.pop("weights").items()}
    return Checkpoint(
        parameters=entries,
        weights=weights,
        moments=groups["moments"],
        gradients=groups["gradients"],
        properties=header["properties"],
        progress=Progress(**header["progress"]),
    )
