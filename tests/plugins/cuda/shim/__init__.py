"""Builds a CUDA kernel's source with the host's C++ compiler, and runs it on the CPU."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=off")
_KERNEL_FLAGS = (
    # Signed overflow wraps on a GPU. Hidden symbols keep one kernel's templates from another's.
    *("-fwrapv", "-fsanitize=alignment", "-fvisibility=hidden", "-fno-gnu-unique", "-nostdlib"),
    *("-nostdinc", f"-I{HERE}", "-include", "cuda_shim.h"),
)
_ENTRY = """
#define EXPORT extern "C" __attribute__((visibility("default")))
#ifdef ARGS_IN_MEMORY
using Given = const Args*;
#else
using Given = Args;
#endif
EXPORT void shim_entry(const Given* a) {{ {name}(*a); }}
EXPORT int shim_size() {{ return sizeof(Given); }}
EXPORT int shim_max_threads() {{ return {max_threads}; }}
"""


class KernelFault(Exception):
    """What would be a failed launch or a hang on a GPU."""


def why_unusable():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the CPU shim needs Linux and g++ 12 or later"
    return None


@functools.cache
def _folder():
    folder = Path(os.environ.get("ORTCORE_TEST_CACHE") or tempfile.mkdtemp(), "cuda-shim")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _headers():
    return [path.read_text() for path in sorted(HERE.glob("*.h"))]


def _build(text, *flags):
    key = hashlib.sha256(repr((text, _FLAGS, flags, _headers())).encode()).hexdigest()
    path = _folder() / f"{key[:32]}.so"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        command = ["g++", *_FLAGS, *flags, "-x", "c++", "-", "-o", partial]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert not done.returncode, done.stderr
        partial.replace(path)
    return path


@functools.cache
def _scheduler():
    # The kernels find the scheduler, and through it libm and libgcc, among the global symbols.
    needs = ("-Wl,--no-as-needed", "-lm", "-lgcc_s")
    path = _build((HERE / "scheduler.cpp").read_text(), "-O2", "-fcf-protection=none", *needs)
    launch = ctypes.CDLL(path, ctypes.RTLD_GLOBAL).shim_launch
    launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_uint] * 2, ctypes.c_bool]
    launch.restype = ctypes.c_char_p
    return launch


class Kernel:
    """Not thread-safe: all kernels share one scheduler."""

    def __init__(self, text):
        self.name, max_threads = re.findall(r"^KERNEL\((\w+), ([^,)]+)", text, re.MULTILINE)[0]
        _scheduler()
        entry = _ENTRY.format(name=self.name, max_threads=max_threads)
        self._library = ctypes.CDLL(_build(text + entry, "-O0", *_KERNEL_FLAGS))

    def __call__(self, blocks, threads, arguments, is_cooperative=False):
        if len(arguments) != self._library.shim_size():
            raise KernelFault(f"{self.name} was given {len(arguments)} bytes of arguments")
        if threads > self._library.shim_max_threads():
            raise KernelFault(f"{self.name} was launched beyond its bounds")
        entry = self._library.shim_entry
        if fault := _scheduler()(entry, arguments, blocks, threads, is_cooperative):
            raise KernelFault(f"{self.name}: {fault.decode()}")


load = functools.cache(Kernel)
