"""Which models the command line names, and where their files are."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from ortcore.errors import InvalidArgument, NoSuchFile

MODEL_FILE = "model.onnx"
_LAYOUT = f"NAME/VERSION/{MODEL_FILE}"

# A model's files by version, the newest first.
Files: TypeAlias = dict[str, Path]


class Catalog:
    """Names come from listing folders. A client's text is looked up, never joined to a path."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.files: dict[str, Path] = {}
        self._folders: list[Path] = []
        for argument in arguments:
            self._add(argument)
        names = [*self.files, *(name for f in self._folders for name, _ in _models_in(f))]
        for name in names:
            if names.count(name) > 1:
                raise _named_twice(name)

    def scan(self) -> dict[str, Files]:
        """What is there now. Of two models with one name, the one in the earlier folder counts."""
        found = {name: {"1": path} for name, path in self.files.items()}
        for folder in self._folders:
            for name, files in _models_in(folder):
                found.setdefault(name, files)
        return found

    def _add(self, argument: str) -> None:
        path = Path(argument)
        if path.is_dir():
            self._add_folder(path.absolute())
            return
        name = path.stem
        if "=" in argument and not path.exists():
            name, _, file = argument.partition("=")
            path = Path(file)
        if not path.is_file():
            raise NoSuchFile(f"{str(path)!r} is not a model file.")
        if not _is_name(name):
            raise InvalidArgument(f"{name!r} cannot name a model in a URL. Use another NAME=FILE.")
        if name in self.files:
            raise _named_twice(name)
        self.files[name] = path.absolute()

    def _add_folder(self, folder: Path) -> None:
        stray = next((p for pattern in ("*.onnx", "*/*.onnx") for p in folder.glob(pattern)), None)
        if stray and not any(_models_in(folder)):
            raise InvalidArgument(
                f"The folder {str(folder)!r} is not laid out as {_LAYOUT}. "
                f"To serve one file, name it: {str(stray)!r}."
            )
        self._folders.append(folder)


def _named_twice(name: str) -> Exception:
    return InvalidArgument(f"Two models are named {name!r}. Rename one, as with NAME=FILE.")


def _is_name(name: str) -> bool:
    # `/v2/models/stats` is the statistics of all models.
    return name.isprintable() and name not in ("", "stats") and not re.search(r"^\.|/", name)


def _models_in(repository: Path) -> Iterator[tuple[str, Files]]:
    root = repository.resolve()
    for model in _folders_in(root, root):
        numbered = [p for p in _folders_in(model, root) if re.fullmatch(r"0|[1-9][0-9]*", p.name)]
        numbered.sort(key=lambda path: int(path.name), reverse=True)
        files = {p.name: p / MODEL_FILE for p in numbered if os.path.isfile(p / MODEL_FILE)}
        if files and _is_name(model.name):
            yield model.name, files


def _folders_in(folder: Path, root: Path) -> list[Path]:
    """Leaves out links that lead out of the repository, and what cannot be read."""
    with contextlib.suppress(OSError):
        folders = filter(os.path.isdir, folder.iterdir())
        return sorted(path for path in folders if path.resolve().is_relative_to(root))
    return []
