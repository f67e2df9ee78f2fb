"""Loading an NVIDIA library, calling it with its status checked, and owning its objects."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortcore.plugin import EPFail, Fail

INSTALL = 'install the `cuda` or `cuda12` extra, as in `pip install ".[cuda]"`'

POINTER, INT, SIZE = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t


class LibraryError(Fail):
    """A library's function returned a status other than success. The cause may be temporary."""


class LibraryOutOfMemory(LibraryError):
    pass


class NotSupported(LibraryError):
    """The library will never take these arguments. No other error leads to another kernel."""


class RoutineRefused(Fail):
    """A routine that a library had offered was `NotSupported` when run.

    After `retire` it is not offered.
    """

    def __init__(self, error: NotSupported, retire: Callable[[], None]) -> None:
        super().__init__(str(error))
        self.retire = retire


@dataclass(frozen=True)
class Interface:
    """A library's functions, which all return a status, with their parameters' types."""

    name: str
    title: str
    status_name: str
    functions: Mapping[str, Sequence[Any]]
    unsupported_statuses: Container[int] = ()
    out_of_memory_statuses: Container[int] = ()


@functools.cache
def open_library(name: str) -> Any:
    """Finds the library in NVIDIA's wheels, in conda or in a system's CUDA toolkit."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


class Library:
    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        try:
            library = open_library(interface.name)
            self._status_name = library[interface.status_name]
            self._functions = {name: library[name] for name in interface.functions}
        except (ImportError, RuntimeError, OSError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise EPFail(f"{interface.title} cannot be loaded ({cause:.160}); {INSTALL}.") from None
        self._status_name.argtypes, self._status_name.restype = [INT], ctypes.c_char_p
        for name, function in self._functions.items():
            function.argtypes, function.restype = interface.functions[name], INT

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._functions[name](*arguments):
            message = f"{name} returned {self._status_name(status).decode()}"
            if status in self._interface.unsupported_statuses:
                raise NotSupported(message)
            if status in self._interface.out_of_memory_statuses:
                raise LibraryOutOfMemory(message)
            raise LibraryError(message)

    def create(self, constructor: str, destructor: str, *arguments: Any) -> "Handle":
        pointer = POINTER()
        self.call(constructor, ctypes.byref(pointer), *arguments)
        return Handle(pointer, self._functions[destructor])


class Handle:
    """An object of a library's, which can be passed to its functions and is destroyed with this."""

    def __init__(self, pointer: ctypes.c_void_p, destroy: Callable[[Any], int]) -> None:
        self._as_parameter_ = pointer
        # At exit the driver may have gone already.
        weakref.finalize(self, destroy, pointer).atexit = False


def integers(values: Sequence[int]) -> Any:
    return (INT * len(values))(*values)
