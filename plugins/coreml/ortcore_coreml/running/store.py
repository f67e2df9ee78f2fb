"""Packages in a folder: what `ortcore compile` writes and `ModelCacheDirectory` reads.

Each package, and each compiled model, holds a record with a format version and a checksum. It is
made beside its place and renamed, so other processes see all of it or nothing.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import xxhash

from ortcore.plugin import Context, cache_key, code_digest, digest, dims, extract, warn
from ortcore_coreml.conversion import ranges_of
from ortcore_coreml.interface import Interface, plain_name
from ortcore_coreml.options import CoreMLOptions

FORMAT_VERSION = 1
RECORD = "ortcore.json"

Record = dict[str, Any]


class PackageStore:
    """Finds and writes one partition's package in a folder."""

    def __init__(
        self, folder: Path, graph: ir.Graph, options: CoreMLOptions, context: Context
    ) -> None:
        self.folder = folder.expanduser().absolute()
        inputs = sorted(graph.inputs, key=_name)
        self._origin = {
            "format version": FORMAT_VERSION,
            "ortcore version": importlib.metadata.version("ortcore"),
            "build of ortcore": code_digest("ortcore_coreml"),
            "precision": options.precision,
            "set of input shapes": {
                _name(v): None if dims(v) is None else [list(r) for r in ranges_of(v, options)]
                for v in inputs
            },
            "graph or set of weights": _fingerprint(graph, inputs),
        }
        # What stays the same when shapes, options or weights change.
        self._family = cache_key([*map(_name, inputs)], sorted(map(_name, graph.outputs)))[:8]
        self._label = plain_name(context.model_path.stem if context.model_path else "", "model")
        # The model's file may have been renamed since.
        ending = f"-{self._family}-{cache_key(self._origin)[:16]}.mlpackage"
        self.package = next(self.folder.glob(f"*{ending}"), self.folder / (self._label + ending))

    def find(self) -> Interface | None:
        if not self.package.exists():
            return None
        if (record := _verified(self.package)) is None:
            warn(f"The Core ML package {str(self.package)!r} is damaged, and is not used.")
            return None
        return Interface.from_json(record["interface"])

    def put(self, write: Callable[[Path], Interface], *, prepared: bool = False) -> Interface:
        with _replacing(self.package) as path:
            interface = write(path)
            fields = {"origin": self._origin, "interface": dataclasses.asdict(interface)}
            _seal(path, {**fields, "prepared": prepared})
        return interface

    def compiled(self, compile: Callable[[Path, Path], Path], *, afresh: bool = False) -> Path:
        """The package as this system compiles it."""
        system = plain_name(f"macOS {platform.mac_ver()[0]} {platform.machine()}", "system")
        place = self.package.with_suffix(f".{system}.mlmodelc")
        if afresh:
            shutil.rmtree(place, ignore_errors=True)
        if _verified(place) is None:
            with _replacing(place) as path:
                _seal(compile(self.package, path), {})
        return place

    def _prepared(self) -> Iterator[tuple[Path, Record]]:
        """The origins of the other packages that `ortcore compile` wrote for this partition."""
        for path in sorted(self.folder.glob(f"{self._label}-{self._family}-*.mlpackage")):
            record = _read(path) or {}
            if (
                path != self.package
                and record.get("prepared")
                and isinstance(record.get("origin"), dict)
            ):
                yield path, record["origin"]

    def has_fixed_packages(self) -> bool:
        sound = (origin for path, origin in self._prepared() if _verified(path))
        shapes = (origin["set of input shapes"].values() for origin in sound)
        return any(all(a == b for ranges in each for a, b in ranges) for each in shapes)

    def why_stale(self) -> str | None:
        """Why a package that was prepared for this partition is not the one that it needs."""
        for path, origin in self._prepared():
            for aspect, ours in self._origin.items():
                if (theirs := origin.get(aspect)) != ours:
                    return f"{path.name} was prepared for another {aspect} ({theirs}, not {ours})"
        return None


def _name(value: ir.Value) -> str:
    return str(value.name)


def _fingerprint(graph: ir.Graph, inputs: list[ir.Value]) -> str:
    """The same whether shapes were fixed before the model was cut, or at a call."""
    copy = extract(list(graph), sorted(graph.outputs, key=_name), inputs)
    for number, value in enumerate(list(copy.initializers.values())):
        value.name = f"\0{number}"
    return digest(copy)


@contextlib.contextmanager
def _replacing(place: Path) -> Iterator[Path]:
    """A path to fill, which then takes `place` unless a sound one is there already."""
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=place.parent) as scratch:
        yield (path := Path(scratch, place.name))
        _heed_umask(path)
        if place.exists() and _verified(place) is None:
            place.rename(Path(scratch, "damaged"))
        try:
            path.rename(place)
        except OSError:
            if _verified(place) is None:
                raise


def _heed_umask(folder: Path) -> None:
    """coremltools writes into temporary folders, which only their owner may read."""
    # Reading the umask means setting it, for every thread. A new folder shows it.
    (probe := folder.with_name("probe")).mkdir()
    mode = stat.S_IMODE(probe.stat().st_mode)
    for path in (folder, *folder.rglob("*")):
        path.chmod(mode if path.is_dir() else mode & 0o666)


def _checksum(folder: Path, fields: Record) -> str:
    state = xxhash.xxh3_128(json.dumps(fields, sort_keys=True).encode())
    # Finder leaves hidden files in the folders that it shows.
    files = (path for path in folder.rglob("[!.]*") if path.is_file() and path.name != RECORD)
    for name in sorted(path.relative_to(folder).as_posix() for path in files):
        state.update(name.encode())
        with (folder / name).open("rb") as file:
            while chunk := file.read(2**20):
                state.update(chunk)
    return state.hexdigest()


def _seal(folder: Path, fields: Record) -> None:
    fields = {"version": FORMAT_VERSION, **fields}
    record = {**fields, "checksum": _checksum(folder, fields)}
    (folder / RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")


def _read(folder: Path) -> Record | None:
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def _verified(folder: Path) -> Record | None:
    record = _read(folder)
    if record is None or record.get("version") != FORMAT_VERSION:
        return None
    checksum = record.pop("checksum", None)
    return record if checksum == _checksum(folder, record) else None
