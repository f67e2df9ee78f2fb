"""Threads, processes, memory, the cache and observers."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.testing import make_model
from ortcore_native import codegen, target
from ortcore_native.compiler import Kernel
from ortcore_native.kernels import driver, pool
from ortcore_native.runtime import memory, threads
from ortcore_native.runtime.layout import Pool
from tests.core.api.support import python, script
from tests.plugins.native.support import NATIVE, assert_same_bits, random, run, session

pytestmark = pytest.mark.unguarded

X = random(200, 256)


def layers(count):
    names = ["x", *(f"y{n}" for n in range(count))]
    nodes = [make_node("MatMul", [a, "w"], [b], name=f"to_{b}") for a, b in pairwise(names)]
    return make_model(nodes, {"x": (np.float32, [None, 256])}, None, {"w": random(256, 256) / 16})


def test_a_call_can_keep_to_its_own_thread():
    opened, options = session(layers(3), num_of_threads=2), ortcore.RunOptions()
    options.add_run_config_entry("native.calling_thread_only", "1")
    jobs, results = [], []
    for given in (None, options, None):
        results.append(opened.run(None, {"x": X}, given))
        jobs.append(threads.pool._fields[Pool.LAST_JOB])
    assert jobs[0] == jobs[1] != jobs[2]
    assert_same_bits(results[0], results[1])


def test_concurrent_calls_and_sessions_share_the_pool():
    sessions = [session(layers(3), num_of_threads=count) for count in (1, 2, 4)]
    (expected,) = sessions[0].run(None, {"x": X})

    def call(number):
        rows = slice(number % 7 * 28)
        assert_same_bits(sessions[number % 3].run(None, {"x": X[rows]}), [expected[rows]])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(300)))


POOL = """
    import os, sys, time, psutil, ortcore
    from tests.plugins.native.test_running import *

    options = ortcore.SessionOptions(intra_op_num_threads=int(sys.argv[1]))
    before = {thread.id for thread in psutil.Process().threads()}
    opened = ortcore.InferenceSession(layers(3), options, [NATIVE])
    expected = opened.run(None, {"x": X})
    workers = {thread.id for thread in psutil.Process().threads()} - before
    print(len(workers))
    # Workers that only spun would never sleep, and the test would time out.
    while any(psutil.Process(n).status() != "sleeping" for n in workers):
        time.sleep(0.01)
    if not (child := os.fork()):
        assert_same_bits(opened.run(None, {"x": X}), expected)
        assert_same_bits(run(layers(3), {"x": X}, num_of_threads=1), expected)
        print(psutil.Process().num_threads() - 1, opened.get_providers()[0], flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="it lists threads as Linux does")
@pytest.mark.parametrize("count", [1, 3])
def test_workers_follow_the_option_sleep_and_come_back_after_a_fork(tmp_path, count):
    limits = {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    printed, _ = python(script(tmp_path, POOL), count, **limits)
    assert printed.split() == [str(count - 1), str(count - 1), NATIVE]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, [2]),
        ({"cpu.max": "max 100000\n"}, []),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_a_containers_quota_is_read(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert sorted(set(threads._quotas(tmp_path))) == cores


def test_terminate_stops_a_call_between_kernels():
    opened, options, x = session(layers(500)), ortcore.RunOptions(), np.tile(X, (200, 1))
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ortcore.Fail, match="terminate"):
        opened.run(None, {"x": x}, options)
    assert opened.run(None, {"x": X[:1]})[0].shape == (1, 256)


def test_a_profile_has_each_kernel_under_its_node(tmp_path):
    options = ortcore.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "p")
    opened = ortcore.InferenceSession(layers(3), options, [NATIVE])
    assert_same_bits(opened.run(None, {"x": X}), run(layers(3), {"x": X}))
    events = json.loads(Path(opened.end_profiling()).read_text())
    nodes = [(e["name"], e["args"]["op_name"]) for e in events if e["cat"] == "Node"]
    assert nodes == [(f"to_y{n}_kernel_time", "MatMul") for n in range(3)]


def test_a_large_outputs_memory_is_used_again_only_after_its_last_view():
    opened = session(layers(1))
    (first,) = opened.run(None, {"x": X})
    address, view, expected = first.ctypes.data, first[1:].T, first[1:].T.copy()
    del first
    (second,) = opened.run(None, {"x": -X})
    assert_same_bits([view], [expected])
    del view
    assert opened.run(None, {"x": X})[0].ctypes.data == address != second.ctypes.data


def test_a_named_cpu_gives_the_hosts_answer():
    cpu = "haswell" if target.host().has("fma") else "generic"
    if not target.host().has_fma:
        pytest.skip("this CPU has no fused multiply-add")
    assert_same_bits(run(layers(2), {"x": X}, cpu=cpu), run(layers(2), {"x": X}))


def test_a_cpu_that_the_host_cannot_run_is_an_error(monkeypatch):
    with pytest.raises(ortcore.InvalidArgument, match="'abacus' is not one of"):
        session(layers(1), cpu="abacus")
    monkeypatch.setattr(target, "host", lambda: target.named("haswell", "x86_64-linux"))
    with pytest.raises(ortcore.InvalidArgument, match="znver4: it lacks avx512"):
        session(layers(1), cpu="znver4")


def test_kernels_compiled_side_by_side_are_those_compiled_in_turn():
    functions = driver.drive, pool.dispatch, pool.work
    cpus = target.host(), target.named("apple-m1", "arm64-apple-darwin")
    sources = [codegen.Source(Kernel(f).source(cpu), cpu) for f in functions for cpu in cpus]
    assert codegen.object_files(sources, 4) == codegen.object_files(sources, 1)
    assert all(
        isinstance(getattr(llvm.ffi.lib, name)._lock, codegen._LockForOthers)
        for name in codegen._SLOW_CALLS
    ), "llvmlite has changed, so kernels now compile in turn"


COUNT_COMPILATIONS = """
    import sys
    from ortcore_native import codegen
    from tests.plugins.native.test_running import *

    compiled, compile = [], codegen.object_file
    codegen.object_file = lambda *arguments: compiled.append(1) or compile(*arguments)
    (y,) = run(layers(1), {"x": X}, cache_dir=sys.argv[1])
    assert np.allclose(y, X @ random(256, 256) / 16, atol=1e-4)
    print(len(compiled))
"""


def test_machine_code_is_cached_unless_others_could_have_written_it(tmp_path):
    folder = tmp_path / "cache"
    folder.mkdir(0o700)

    def compilations():
        return int(python(script(tmp_path, COUNT_COMPILATIONS), folder)[0])

    cold = compilations()
    assert (cold > 0, compilations()) == (True, 0)
    next(folder.iterdir()).write_bytes(b"damaged")
    assert compilations() == 1
    if hasattr(os, "getuid"):
        folder.chmod(0o777)
        assert compilations() == cold


@pytest.mark.unguarded
def test_weights_that_share_a_slab_are_aligned_and_apart():
    sizes = [20_001, 3, 2**22, 2**22 - 1, 70_000, 2**22, 2**22, 2**23]
    arrays = [memory.aligned_empty([size], np.uint8) for size in sizes]
    for number, array in enumerate(arrays):
        array[:] = number
    assert [(len(a), a.ctypes.data % 64, a.min(), a.max()) for a in arrays] == [
        (size, 0, number, number) for number, size in enumerate(sizes)
    ]
