"""From the paths, globs and URIs that a user gives to a job's files, in a fixed order."""

import fnmatch
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from pyarrow import fs

from ortcore.errors import InvalidArgument, NoSuchFile
from ortcore_cluster.jobs.inputs.formats import KNOWN
from ortcore_cluster.jobs.storage import Location, PathLike, Stamp

_WILDCARD = re.compile(r"[*?[]")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class FoundFile(NamedTuple):
    location: Location
    stamp: Stamp
    # From folder names such as `day=monday`.
    partition: dict[str, str | None]


def find_files(
    inputs: Iterable[PathLike], output: Location, is_data: Callable[[str], bool]
) -> list[FoundFile]:
    """Each file once, however often it is named. Nothing in `output` counts as input.

    Args:
        is_data: whether a file of this name that lies in a folder counts.
    """
    found: dict[str, tuple[Location, fs.FileInfo]] = {}
    roots, inside_output = [], f"{output.resolved()}/"
    for pattern in map(Location.parse, inputs):
        try:
            root, matches = _matches(pattern)
            files = [file for match in matches for file in _files_of(pattern, match, is_data)]
        except (OSError, UnicodeError) as error:
            raise InvalidArgument(f"Cannot list the input {str(pattern)!r}: {error}") from None
        if not matches:
            raise NoSuchFile(f"No input file matches {str(pattern)!r}.")
        named = {pattern.at(info.path).resolved(): info for info in reversed(files)}
        names = [name for name in reversed(named) if not name.startswith(inside_output)]
        if not names:
            raise NoSuchFile(f"There is no input file in {str(pattern)!r}. Known formats: {KNOWN}.")
        for name in names:
            found.setdefault(name, (pattern.at(named[name].path), named[name]))
        roots.append(root.split("/"))
    if not found:
        raise InvalidArgument("A job needs at least one input.")
    # Folders above what all the inputs share are no part of the data set.
    depth = len([*itertools.takewhile(lambda names: len({*names}) == 1, zip(*roots))])
    return [
        FoundFile(file, file.stamp(info), _partition(file.path.split("/")[depth:-1]))
        for file, info in found.values()
    ]


def _is_hidden(name: str) -> bool:
    """As Spark and Arrow mark what in a data set is not data."""
    return name.startswith((".", "_"))


def _matches(pattern: Location) -> tuple[str, list[fs.FileInfo]]:
    """The part of the path before any wildcard, and the files and folders that match."""
    if pattern.exists():
        return pattern.path, [pattern.info()]
    parts = pattern.path.split("/")
    fixed = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    # A folder's own name may have brackets.
    while fixed < len(parts) and pattern.at("/".join(parts[: fixed + 1])).exists():
        fixed += 1
    root = pattern.at("/".join(parts[:fixed]) or "/")
    matches = _glob(root, root.info(), parts[fixed:])
    return root.path, sorted(matches, key=lambda info: info.path)


def _glob(root: Location, info: fs.FileInfo, parts: Sequence[str]) -> Iterator[fs.FileInfo]:
    if not parts:
        yield from [info] if info.type != fs.FileType.NotFound else []
    elif info.type == fs.FileType.Directory:
        part, *rest = parts
        if part == "**":
            yield from _glob(root, info, rest)
        for entry in root.at(info.path).entries() if rest or part != "**" else ():
            is_visible = _is_hidden(part) or not _is_hidden(entry.base_name)
            if is_visible and fnmatch.fnmatch(entry.base_name, part):
                yield from _glob(root, entry, parts if part == "**" else rest)


def _files_of(
    pattern: Location, match: fs.FileInfo, is_data: Callable[[str], bool]
) -> Iterator[fs.FileInfo]:
    if match.type != fs.FileType.Directory:
        yield match
        return
    entries = pattern.at(match.path).entries(recursive=True)
    if pattern.is_local:
        _refuse_broken_links(match.path, is_data)
    for entry in sorted(entries, key=lambda entry: entry.path.split("/")):
        is_visible = not any(map(_is_hidden, entry.path[len(match.path) :].split("/")))
        if entry.type != fs.FileType.Directory and is_visible and is_data(entry.base_name):
            yield entry


def _refuse_broken_links(folder: str, is_data: Callable[[str], bool]) -> None:
    """Arrow's listing leaves them out without a word."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        for name in names:
            path = os.path.join(parent, name)
            if not _is_hidden(name) and is_data(name) and not os.path.exists(path):
                raise NoSuchFile(f"Input file {path!r} is a link to a file that does not exist.")


def _partition(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {unquote(key): None if v == _NULL_PARTITION else unquote(v) for key, v in pairs}
