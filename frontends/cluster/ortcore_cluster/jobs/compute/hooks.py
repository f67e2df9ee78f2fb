"""The user's own functions: sending them to the workers, and calling them there."""

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from ortcore.errors import InvalidArgument, NoSuchFile
from ortcore.frontend import Array
from ortcore_cluster.jobs.compute.faults import JobError, RowError
from ortcore_cluster.jobs.shards import ERROR
from ortcore_cluster.user_code import fingerprint, pickled_by_value

HookFunction: TypeAlias = Callable[[dict[str, Array]], Mapping[str, Any]]

# The file's own name may be that of a module which is loaded already, such as `code`.
_MODULE = "ortcore_hook_{}"


class _File(NamedTuple):
    path: str
    source: bytes


@dataclass
class Hook:
    # Such as "--before", and the function's name.
    role: str
    name: str
    digest: str
    # Either a pickled function, or the sources of its module and of those beside it that it uses.
    payload: bytes | Mapping[str, _File]

    @classmethod
    def of(cls, role: str, given: "str | HookFunction | None") -> "Hook | None":
        """From a function, or from FILE.py:NAME. That file runs on the workers alone."""
        if given is None:
            return None
        if callable(given):
            name = getattr(given, "__name__", type(given).__name__)
            payload = pickled_by_value(given, [given], f"The function {name!r}")
            return cls(role, name, fingerprint(given), payload)
        file, _, name = str(given).rpartition(":")
        if not (file and name.isidentifier()):
            raise InvalidArgument(f"{role} is {given!r}, but must be FILE.py:NAME.")
        files = _sources(Path(file).expanduser().absolute())
        digest = fingerprint([name, *(file.source.splitlines() for file in files.values())])
        main = files.pop("")
        return cls(role, name, digest, {_MODULE.format(fingerprint(main)): main, **files})

    def load(self) -> None:
        """On a worker, before its first batch."""
        self._function = self._loaded()

    def _loaded(self) -> HookFunction:
        try:
            if isinstance(self.payload, bytes):
                return pickle.loads(self.payload)
            sys.meta_path.insert(_after_built_in_finders(), _Importer(self.payload))
            return getattr(importlib.import_module(next(iter(self.payload))), self.name)
        except (Exception, SystemExit) as error:
            raise JobError(f"{self} cannot be loaded: {type(error).__name__}: {error}") from None

    def __str__(self) -> str:
        return f"The {self.role} function {self.name!r}"

    def __call__(
        self, given: Mapping[str, Array], count: int, results: Mapping[str, Array] | None = None
    ) -> tuple[dict[str, Any], set[str]]:
        """The columns that it returns, apart from the `given` ones that it left untouched."""
        before = {name: array.tobytes() for name, array in given.items()}
        returned = self._returned({**given, **(results or {})}, count)
        same = (name for name, array in given.items() if returned.get(name) is array)
        untouched = {name for name in same if given[name].tobytes() == before[name]}
        if ERROR in returned.keys() - untouched:
            raise JobError(f"{self} returned a column {ERROR!r}, and a job needs that name.")
        return {name: cells for name, cells in returned.items() if name not in untouched}, untouched

    def _returned(self, columns: Mapping[str, Array], count: int) -> Mapping[str, Any]:
        try:
            returned = self._function(dict(columns))
        except (Exception, SystemExit) as error:
            hint = f" (the columns are {list(columns)})" if isinstance(error, KeyError) else ""
            raise RowError(f"{self} raised {type(error).__name__}: {error}{hint}") from error
        if not isinstance(returned, Mapping):
            raise JobError(f"{self} returned {type(returned).__name__}, not a dict of columns.")
        for name, cells in returned.items():
            is_column = hasattr(cells, "__len__") and not isinstance(cells, str | bytes | Mapping)
            found = len(cells) if is_column and getattr(cells, "ndim", None) != 0 else "no list of"
            if found != count or not isinstance(name, str):
                raise JobError(
                    f"{self} returned {found} entries in the column {name!r} for {count} rows. "
                    "Each column needs a name, and an entry for each row."
                )
        return returned


def _sources(main: Path) -> dict[str, _File]:
    """By module name: the file itself, as "", and the modules in its folder that it imports."""
    if not main.is_file():
        raise NoSuchFile(f"There is no file {str(main)!r}.")
    files: dict[str, _File] = {}
    pending = [("", main)]
    while pending:
        name, path = pending.pop(0)
        if name not in files:
            files[name] = _File(str(path), path.read_bytes())
            pending += (m for top in _imports(files[name]) for m in _modules(main.parent, top))
    return files


def _imports(file: _File) -> Iterator[str]:
    try:
        tree = ast.parse(file.source, file.path)
    except (SyntaxError, ValueError) as error:
        raise InvalidArgument(f"{file.path!r} is not valid Python: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _modules(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    if (folder / f"{name}.py").is_file():
        yield name, folder / f"{name}.py"
    elif (folder / name / "__init__.py").is_file():
        for path in sorted((folder / name).rglob("*.py")):
            parts = path.relative_to(folder).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__"), path


def _after_built_in_finders() -> int:
    return sys.meta_path.index(importlib.machinery.PathFinder)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports modules from sources that were sent, as if they lay where they do for the driver."""

    def __init__(self, files: Mapping[str, _File]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        is_package = self._files[name].path.endswith("__init__.py")
        return importlib.util.spec_from_loader(name, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__, source = self._files[module.__name__]
        exec(compile(source, module.__file__, "exec"), vars(module))
