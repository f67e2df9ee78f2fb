"""Object files, linked into this process."""

import ctypes
import functools
import os
import threading
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class MachineCode(NamedTuple):
    symbol: str
    object_file: bytes


_addresses: dict[str, int] = {}
# LLVM is not thread-safe. A fork waits for this, so that the child never sees LLVM half way.
lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Worker threads run its code until the process ends, so not even shutdown may free it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))
    return linker


def address_of(code: MachineCode) -> int:
    """It is linked at the first request, and stays loaded."""
    if code.symbol not in _addresses:
        with lock:
            if code.symbol not in _addresses:
                _linker().add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
                _linker().finalize_object()
                _addresses[code.symbol] = _linker().get_function_address(code.symbol)
    return _addresses[code.symbol]


def python_function(name: str) -> int:
    """The address of a function in Python's C API, which spares us each system's own."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
