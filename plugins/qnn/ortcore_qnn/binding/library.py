"""The library's function table, its errors and its log."""

import ctypes
import re
from collections import deque
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ortcore_qnn.binding import structs

# Vendor-specific blocks have moved between releases, so only layouts that were tested are used.
CORE_API = (2, 40)
_HTP_BACKEND_ID = 6
_ERRORS_ONLY = 1
# The cause comes first, and each caller then adds a line that says it failed.
_LINES_QUOTED = 2

_P, _U32, _U64 = c_void_p, c_uint32, c_uint64
# The slot of each function in the table, then its argument types.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "backendCreate": (1, _P, _P, _P),
    "backendGetBuildId": (4, _P),
    "backendValidateOpConfig": (7, _P, structs.OpConfig),
    "contextCreate": (9, _P, _P, _P, _P),
    "contextGetBinarySize": (11, _P, _P),
    "contextGetBinary": (12, _P, _P, _U64, _P),
    "contextCreateFromBinary": (13, _P, _P, _P, _P, _U64, _P, _P),
    "contextFree": (14, _P, _P),
    "graphCreate": (15, _P, c_char_p, _P, _P),
    "graphAddNode": (18, _P, structs.OpConfig),
    "graphFinalize": (19, _P, _P, _P),
    "graphRetrieve": (20, _P, c_char_p, _P),
    "graphExecute": (21, _P, _P, _U32, _P, _U32, _P, _P),
    "tensorCreateGraphTensor": (24, _P, _P),
    "logCreate": (25, _P, _U32, _P),
    "profileCreate": (28, _P, _U32, _P),
    "profileGetEvents": (30, _P, _P, _P),
    "profileGetSubEvents": (31, _U64, _P, _P),
    "profileGetEventData": (32, _U64, _P),
    "profileFree": (34, _P),
    "deviceGetInfrastructure": (39, _P),
    "deviceCreate": (40, _P, _P, _P),
    "deviceFree": (43, _P),
}
_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_char_p, _U32, _U64, _P)


class QnnError(Exception):
    """The library returned an error, or the call would have crashed it."""

    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


def c_function(address: int, *argument_types: Any) -> Any:
    """A function of the library. All return a status whose low 16 bits are 0 on success."""
    return ctypes.CFUNCTYPE(_U64, *argument_types)(address)


def load_interface(path: Path, entry_point: str, layout: Any) -> Any:
    """The first function table that a QNN library offers."""
    try:
        get_providers = getattr(ctypes.CDLL(str(path)), entry_point)
    except (OSError, AttributeError) as error:
        raise QnnError(f"{path} does not load as a QNN library: {error}") from None
    providers, count = POINTER(POINTER(layout))(), _U32()
    if get_providers(byref(providers), byref(count)) or not count.value:
        raise QnnError(f"{path} offers no QNN interface")
    return providers[0].contents


def check_interface(interface: structs.Interface, path: Path) -> None:
    version = tuple(interface.core_version[:2])
    if version != CORE_API:
        raise QnnError(
            f"{path} has QNN core API {version[0]}.{version[1]}, but only the layouts of "
            f"{CORE_API[0]}.{CORE_API[1]} are known (QNN SDK 2.51, onnxruntime-qnn 2.7.0)"
        )
    if interface.backend_id != _HTP_BACKEND_ID:
        raise QnnError(f"{path} is not the HTP back end, which is the only one supported")


class Library:
    """One loaded back end. Callers take turns, so that each error gets its own log lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        interface = load_interface(path, "QnnInterface_getProviders", structs.Interface)
        check_interface(interface, path)
        self._functions = {
            name: c_function(interface.functions[slot], *arguments)
            for name, (slot, *arguments) in _FUNCTIONS.items()
        }
        self._lines: deque[str] = deque(maxlen=1024)
        self._callback = _LOG_CALLBACK(self._log)
        self.logger = self.create("logCreate", self._callback, _ERRORS_ONLY)
        build = c_char_p()
        self.call("backendGetBuildId", byref(build))
        self.build = (build.value or b"").decode()

    def call(self, function: str, *arguments: Any) -> None:
        self._lines.clear()
        if status := self._functions[function](*arguments) & 0xFFFF:
            reason = "; ".join(list(dict.fromkeys(self._lines))[:_LINES_QUOTED])
            message = f"{function} failed with error {status}: {reason or 'no reason given'}"
            raise QnnError(message, status)

    def create(self, function: str, *arguments: Any) -> c_void_p:
        """Call a function whose last argument receives a handle."""
        handle = c_void_p()
        self.call(function, *arguments, byref(handle))
        return handle

    def _log(self, template: bytes, level: int, time: int, arguments: int) -> None:
        # On every 64-bit ABI that QNN ships for, a va_list argument is passed as one pointer.
        text = ctypes.create_string_buffer(1024)
        ctypes.pythonapi.PyOS_vsnprintf(text, _U64(len(text)), template, _P(arguments))
        line = re.sub(r"^\s*(QnnDsp )?<E>", "", text.value.decode(errors="replace"))
        self._lines.append(" ".join(line.split()))
