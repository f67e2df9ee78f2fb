"""The user's own code: pickling it for nodes that lack its files, and telling when it changes."""

import contextlib
import copyreg
import dis
import functools
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from ray import cloudpickle

from ortcore.errors import InvalidArgument

_registry_lock = threading.Lock()
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
# What Python itself puts in a class.
_CLASS_DETAILS = ("__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "_abc_impl")


def _is_own(module: types.ModuleType | None) -> bool:
    """Neither ortcore's nor installed. A script, a notebook or a prompt is the user's too."""
    if module is None or module.__name__ == "__main__":
        return True
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    file = getattr(module, "__file__", None) or installed[0]
    is_installed = file.startswith(installed) or {"site-packages", "dist-packages"} & {
        *Path(file).parts
    }
    return not (module.__name__.startswith("ortcore") or is_installed)


def _module_of(item: Any) -> types.ModuleType | None:
    item = item.func if isinstance(item, functools.partial) else item
    return sys.modules.get(getattr(item, "__module__", None) or "")


def pickled_by_value(value: Any, code: Iterable[Any], what: str) -> bytes:
    """`code` has the functions and classes within the value whose modules may be the user's."""
    modules = {module for module in map(_module_of, code) if module and _is_own(module)}
    with _registry_lock, contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(value)
        except Exception as error:
            raise InvalidArgument(f"{what} cannot be sent to other nodes: {error}") from None


def fingerprint(value: Any) -> str:
    """A digest of a function's code and of all that it refers to, or of any other value.

    Unlike a pickle's, it is the same in every process, and wherever in whichever file the code is.
    """
    return _digest(value, {}).hex()


def _digest(value: Any, seen: dict[int, tuple[Any, bytes]]) -> bytes:
    if isinstance(value, _ATOMS):
        return xxhash.xxh3_128_digest(value if isinstance(value, bytes) else ascii(value).encode())
    if id(value) not in seen:
        # The value is held so that its id is not reused. One that contains itself gets no further.
        seen[id(value)] = value, b""
        digests = [_digest(part, seen) for part in _parts(value)]
        ordered = sorted(digests) if isinstance(value, set | frozenset) else digests
        seen[id(value)] = value, xxhash.xxh3_128_digest(b"".join(ordered))
    return seen[id(value)][1]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return [type(value).__name__, *value]
    if isinstance(value, dict | types.MappingProxyType):
        return value.items()
    if isinstance(value, np.ndarray):
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return str(value.dtype), value.shape, data
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, types.ModuleType):
        file = getattr(value, "__file__", None)
        return [Path(file).read_bytes() if file and _is_own(value) else value.__name__]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        if not _is_own(_module_of(value)):
            return value.__module__, value.__qualname__
        return value.__bases__, {k: v for k, v in vars(value).items() if k not in _CLASS_DETAILS}
    if isinstance(value, property):
        return [value.fget]
    if wrapped := getattr(value, "__wrapped__", None):
        return [wrapped]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # Such as a lock, which has no state that matters.
        return [type(value)]
    parts = [reduced] if isinstance(reduced, str) else reduced
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not bound yet.
            yield cell.cell_contents
    if not _is_own(_module_of(function)):
        yield from (function.__module__, function.__qualname__)
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield _globals_used(function.__code__, function.__globals__)


def _globals_used(code: types.CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    loads = (
        i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    used = {name: namespace[name] for name in loads if name in namespace}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            used |= _globals_used(constant, namespace)
    return used
