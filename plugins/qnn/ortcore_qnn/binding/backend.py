"""The process's one handle to each HTP library, and the SoCs that it compiles for."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from ctypes import c_void_p
from pathlib import Path

from ortcore_qnn.binding import marshal, structs
from ortcore_qnn.binding.library import Library, QnnError
from ortcore_qnn.binding.spec import Op, Tensor

_BAD_DEVICE_CONFIG = 14001

# Reentrant, because the garbage collector may free a context in the middle of a call.
_lock = threading.RLock()


def _after_fork() -> None:
    """The threads that held the lock or served the library are not in the child."""
    global _lock
    _lock = threading.RLock()
    # The library's destructors would crash joining them. This handler runs first, once Python has
    # shut down, and leaves with the status that it is given.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


class UnknownSoc(QnnError):
    """The library has no such SoC model."""


class _Shared:
    """The library and its handles, which last as long as the process."""

    def __init__(self, path: Path) -> None:
        self.process = os.getpid()
        self.library = Library(path)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_after_fork)
        self.handle = self.library.create("backendCreate", self.library.logger, None)
        self.devices: dict[int, c_void_p] = {}
        self.soc_model: int | None = None

    def select(self, soc_model: int) -> None:
        """Creating a device sets the SoC for every handle in the process."""
        if soc_model == self.soc_model:
            return
        self.soc_model = None
        config = structs.custom_configs([structs.words(0, 0, soc_model)] if soc_model else [])
        try:
            device = self.library.create("deviceCreate", self.library.logger, config)
        except QnnError as error:
            if soc_model and error.status == _BAD_DEVICE_CONFIG:
                raise UnknownSoc(f"the library does not know SoC model {soc_model}.") from None
            raise
        if self.devices.setdefault(soc_model, device) is not device:
            self.library.call("deviceFree", device)
        self.soc_model = soc_model


_shared = functools.cache(_Shared)


class Backend:
    """The library, set up for one SoC model. 0 means the SoC that it runs on."""

    def __init__(self, path: Path, soc_model: int) -> None:
        self.soc_model = soc_model
        with _lock:
            self._shared = _shared(path)
        self.path = path
        self.handle = self._shared.handle
        with self.exclusive():
            self.device = self._shared.devices[soc_model]

    @property
    def build(self) -> str:
        return self._shared.library.build

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, where the library would wait for threads it has lost."""
        return self._shared.process != os.getpid()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[Library]:
        """Sole use of the library, with this SoC selected."""
        if self.inherited:
            raise QnnError('QNN cannot be used after a fork; start processes with "spawn"')
        with _lock:
            self._shared.select(self.soc_model)
            yield self._shared.library

    def validate(self, op: Op) -> None:
        """Raise the library's objection to `op`, if it has one. Building does not check."""

        @functools.cache
        def struct_of(tensor: Tensor) -> structs.Tensor:
            role = structs.Role.INTERMEDIATE if tensor.data is None else structs.Role.STATIC
            return marshal.tensor_struct(tensor, f"${struct_of.cache_info().currsize}", role)

        config = marshal.op_struct(op, struct_of)
        with self.exclusive() as library:
            library.call("backendValidateOpConfig", self.handle, config)
