"""Strict sessions on the native provider, and the ways in which its bits must not change."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np

from ortcore.testing import open_session
from ortcore_native import target

NATIVE, NUMPY = "NativeExecutionProvider", "NumPyExecutionProvider"

# Vector bytes and registers of NEON, AVX2 and AVX-512. LLVM splits vectors that the host lacks.
TILINGS = [(16, 32), (32, 16), (64, 32)]


def session(model, **options):
    """No node and no call may go to another provider."""
    return open_session(model, [(NATIVE, options)], strict=True)


def run(model, feed, **options):
    return session(model, **options).run(None, feed)


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@contextlib.contextmanager
def tiled_as(vector_bytes, registers):
    """Sessions that are opened meanwhile compile with another CPU's tiles."""
    chosen = replace(target.host(), vector_bytes=vector_bytes, registers=registers)
    with mock.patch.object(target, "chosen", lambda cpu: chosen):
        yield


def assert_same_bits(actual, expected):
    assert [(a.dtype, a.shape) for a in actual] == [(a.dtype, a.shape) for a in expected]
    for a, b in zip(actual, expected):
        assert a.tobytes() == b.tobytes(), f"{np.sum(a != b)} of {a.size} elements differ"


def run_every_way(model, feed):
    """The outputs, once they have been the same at each thread count and in each tiling."""
    first = run(model, feed, num_of_threads=1)
    assert_same_bits(run(model, feed, num_of_threads=3), first)
    for tiling in TILINGS:
        with tiled_as(*tiling):
            assert_same_bits(run(model, feed), first)
    return first


def runnable_cpus():
    """The host, and a CPU for each older kind of integer instructions that the host can run."""
    host, found = target.host(), [""]
    for cpu in ("x86-64", "nehalem", "haswell", "skylake-avx512", "cortex-a72"):
        with contextlib.suppress(ValueError):
            if target.chosen(cpu).features != host.features:
                found.append(cpu)
    return found
