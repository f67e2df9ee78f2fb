"""The shim and the double must catch the faults that they are there to catch."""

import re
import struct

import numpy as np
import pytest

from ortcore_cuda.kernels import source
from tests.plugins.cuda import shim
from tests.plugins.cuda.double import module
from tests.plugins.cuda.support import F32, random, softmax

pytestmark = pytest.mark.usefixtures("machine")


def _softmax_error(text):
    x = random(2, 300) - 10
    y = np.empty_like(x)
    shim.load(text)(2, 128, struct.pack("5q", y.ctypes.data, x.ctypes.data, 2, 300, 1))
    return abs(y - np.log(softmax(x))).max()


def test_the_shim_notices_each_missing_barrier():
    text = source("softmax", T=F32, LOGARITHM=True).text
    assert _softmax_error(text) < 1e-5
    barriers = list(re.finditer(r"__syncthreads\(\);", text))
    assert len(barriers) == 2
    for barrier in barriers:
        assert not _softmax_error(text[: barrier.start()] + text[barrier.end() :]) < 1e-2


def test_the_shim_notices_a_barrier_that_some_threads_skip():
    text = source("softmax", T=F32, LOGARITHM=True).text
    with pytest.raises(shim.KernelFault, match="barrier"):
        _softmax_error(text.replace("__syncthreads();", "if (threadIdx.x < 40) __syncthreads();"))
    assert _softmax_error(text) < 1e-5


def test_the_shim_notices_a_misaligned_pack():
    x = np.zeros(16, F32)
    odd = x.ctypes.data + -x.ctypes.data % 16 + 4
    kernel = shim.load(source("bias_gelu", T=F32, WIDTH=4, TANH=False).text)
    with pytest.raises(shim.KernelFault, match="misaligned"):
        kernel(1, 32, struct.pack("5q", odd, odd, odd, 1, 1))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: x + np.ones(3, F32),
        lambda xp, x: xp.add(x, [1, 2, 3]),
        lambda xp, x: np.asarray(x),
        lambda xp, x: np.exp(x),
        lambda xp, x: x.max(initial=0),
        lambda xp, x: x.take(0, mode="clip"),
        lambda xp, x: range(x[0].astype(int)),
        lambda xp, x: x.ctypes,
        lambda xp, x: xp.errstate,
        lambda xp, x: x.astype(object),
        lambda xp, x: x.set(np.ones(3)),
    ],
)
def test_the_double_rejects_what_cupy_rejects(misuse):
    with pytest.raises((TypeError, AttributeError, ValueError)):
        misuse(module(), module().ones(3, F32))


def test_the_double_rejects_transfers_during_capture_and_a_graphs_freed_memory():
    cuda, x, y = module().cuda, module().ones(3, F32), module().ones(3, F32)
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for transfer in (x.get, stream.synchronize, lambda: y.set(np.ones(3, F32))):
            with pytest.raises(RuntimeError):
                transfer()
        cuda.runtime.memcpyAsync(y.data.ptr, x.data.ptr, 12, 3, stream.ptr)
        graph = stream.end_capture()
        graph.launch(stream)
        del x, transfer
        with pytest.raises(RuntimeError, match="IllegalAddress"):
            graph.launch(stream)
