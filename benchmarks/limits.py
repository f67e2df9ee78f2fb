"""The machine's own limits, to judge kernels by: its float32 rate, and how fast it reads memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.turns import machine
from ortcore_native.compiler import Kernel, address_of
from ortcore_native.language import F32, fma
from ortcore_native.runtime.threads import usable_cores
from ortcore_native.target import host

_CHAINS, _STREAMS = 12, 4
_STEPS, _BYTES = 20_000_000, 2**29


def multiply_add(k, result, steps):
    factor = result[0].splat(k.target.lanes)
    sums = [k.variable(factor + chain) for chain in range(_CHAINS)]
    for _ in k.range(steps):
        for total in sums:
            total.value = fma(total.value, factor, factor)
    result[1] = sum(total.value for total in sums).sum()


def read(k, data, count):
    sums = [k.variable(k.constant(0, F32, 16)) for _ in range(_STREAMS)]
    for at in k.range(0, count // _STREAMS, 16):
        for stream, total in enumerate(sums):
            place = data + (at + count // _STREAMS * stream)
            (place + 512).prefetch()
            total.value += place.load(16)
    data[1] = sum(total.value for total in sums).sum()


def _best_seconds(function, arrays, count):
    """With a thread for each array."""
    address = address_of(Kernel(function, (F32, int)), host())
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    arguments = [np.array([array.ctypes.data, count]) for array in arrays]
    times = []
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(7):
            start = time.perf_counter()
            list(pool.map(lambda words: kernel(words.ctypes.data), arguments))
            times.append(time.perf_counter() - start)
    return min(times)


def gigaflops(threads):
    seconds = _best_seconds(multiply_add, np.zeros((threads, 64), np.float32), _STEPS)
    return 2e-9 * _CHAINS * host().lanes * _STEPS * threads / seconds


def gigabytes_per_second(threads):
    data = np.ones((threads, _BYTES // 4 // threads), np.float32)
    return 1e-9 * data.nbytes / _best_seconds(read, data, data.shape[1] // 64 * 64)


def describe(threads):
    rates = f"{gigaflops(threads):.0f} GFLOP/s, {gigabytes_per_second(threads):.1f} GB/s"
    return f"{threads} of the cores: {rates}"


if __name__ == "__main__":
    print(machine(), *map(describe, sorted({1, usable_cores()})), sep="\n")
