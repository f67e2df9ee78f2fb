"""A strict stand-in for CuPy, cuBLASLt and cuDNN, whose kernels run through the CPU shim."""

import contextlib
import functools
import os
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

from ortcore_cuda import availability, card, gpu, provider
from ortcore_cuda.native import driver, library, nvrtc
from tests.plugins.cuda.double import arrays, cuda, machine
from tests.plugins.cuda.double.cudnn import Cudnn
from tests.plugins.cuda.double.libraries import CublasLt


class _Compiler:
    """The binary is the source itself, which the double's modules give to the shim."""

    def __init__(self, capability):
        self.version = "shim"

    def options(self, source):
        return []

    def compile(self, source):
        machine.current.sources.add(source)
        return source.text.encode()


@functools.cache
def module():
    cupy = ModuleType("cupy")
    vars(cupy).update(arrays.namespace(), __version__="double")
    cupy.cuda = SimpleNamespace(**{name: getattr(cuda, name) for name in cuda.EXPORTS})
    return cupy


@contextlib.contextmanager
def installed():
    """Puts a new machine in the place of the real one, and checks its memory afterwards."""
    fresh = machine.current = machine.Machine()
    fresh.default_pool = cuda.MemoryPool()
    cuda.Stream(null=True)
    libraries = fresh.libraries = {"cublasLt": CublasLt(), "cudnn": Cudnn()}

    def open_library(name):
        if name not in libraries:
            raise RuntimeError(f'Failure finding "lib{name}.so": No such file\n  listdir(...)')
        return libraries[name]

    real = sys.modules.get("cupy")
    sys.modules["cupy"] = module()
    try:
        with (
            mock.patch.object(library, "open_library", open_library),
            mock.patch.object(nvrtc, "Compiler", _Compiler),
            mock.patch.object(gpu, "kernel_cache", lambda folder: None),
            mock.patch.object(driver, "version", lambda: fresh.driver_version),
            mock.patch.object(driver, "has_context", fresh.contexts.__contains__),
            mock.patch.object(availability, "_needed_cuda", lambda: fresh.needed_cuda),
            mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1"),
            mock.patch.object(card, "_cards", {}),
        ):
            yield fresh
            fresh.check_guards()
    finally:
        provider._memory_outside_sessions.cache_clear()
        del sys.modules["cupy"]
        if real:
            sys.modules["cupy"] = real


_until_exit = contextlib.ExitStack()


def pretend_in_worker():
    """Installs the double for the rest of a worker process's life."""
    _until_exit.enter_context(installed())
