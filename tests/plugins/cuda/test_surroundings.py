"""Living beside other users of CUDA: the thread's device and stream, and their queued work."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore import OrtValue
from tests.plugins.cuda import double
from tests.plugins.cuda.support import random, session_for

NODES, X = [make_node("Neg", ["x"], ["y"])], random(3, 8)
cupy = double.module()


def use_everything(device_id):
    session = session_for(
        NODES, {"x": X}, device_id=device_id, gpu_mem_limit=2**20, enable_cuda_graph=True
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X, "cuda", device_id))
    binding.bind_output("y", "cuda", device_id)
    for _ in range(3):
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -X)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(pool.submit(session.run, None, {"x": X}).result()[0], -X)
    del session, binding
    gc.collect()


def test_a_session_on_the_second_gpu_opens_no_context_on_the_first(machine):
    use_everything(1)
    assert machine.contexts == {1}


@pytest.mark.parametrize("own", [0, 1])
def test_a_program_that_uses_another_gpu_stays_on_it(machine, own):
    cupy.cuda.runtime.setDevice(own)
    use_everything(1 - own)
    assert cupy.cuda.runtime.getDevice() == own


@pytest.mark.parametrize("enter", ["use", "__enter__"])
def test_the_programs_current_stream_stays_current(machine, enter):
    stream = getattr(cupy.cuda.Stream(non_blocking=True), enter)()
    use_everything(0)
    assert cupy.cuda.get_current_stream() is stream


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_synchronizing_a_binding_waits_for_every_stream(machine, side):
    session, x = session_for(NODES, {"x": X}), cupy.zeros(X.shape, X.dtype)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, X.dtype, X.shape, x.data.ptr)
    binding.bind_output("y")
    machine.foreign_work.append(lambda: np.copyto(x._host, X))
    session.run_with_iobinding(binding)
    assert machine.foreign_work, "a run should wait for its own stream only"
    getattr(binding, f"synchronize_{side}")()
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -X)


def test_waiting_for_the_device_lets_another_threads_capture_end(machine, monkeypatch):
    binding = session_for(NODES, {"x": X}).io_binding()
    session = session_for(NODES, {"x": X}, enable_cuda_graph=True)
    end_capture, waits, has_ended = cupy.cuda.Stream.end_capture, [], threading.Event()

    def wait_meanwhile(stream):
        waits.append(pool.submit(binding.synchronize_inputs))
        waits[0].add_done_callback(lambda _: has_ended.set())
        # It cannot end before the capture does, unless it fails.
        has_ended.wait(0.1)
        return end_capture(stream)

    monkeypatch.setattr(cupy.cuda.Stream, "end_capture", wait_meanwhile)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            session.run(None, {"x": X})
    assert [wait.exception() for wait in waits] == [None]
