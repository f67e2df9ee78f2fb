"""Threads, interruptions, forks and memory."""

import _thread
import gc
import json
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import ortcore
from ortcore.testing import make_model
from tests.core.api.support import CPU, X, counting_loop, matmul, python, whole

FOR_EVER = {"steps": 2**62}


def test_threads_get_their_own_answers_while_providers_change(open_on, provider):
    weight = whole(64, 64)
    session = open_on(matmul(weight))

    def call(seed):
        if seed % 50 == 25:
            session.set_providers([provider])
        x = whole(20 + seed % 5, 64, seed=seed)
        assert_array_equal(session.run(None, {"x": x})[0], x @ weight)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(200)))


def test_terminate_stops_every_call_that_has_those_options(open_on):
    session, options = open_on(counting_loop()), ortcore.RunOptions()
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(session.run, None, FOR_EVER, options) for _ in range(2)]
        try:
            assert session.run(None, {"steps": 200})[0] == 200
        finally:
            options.terminate = True
        for call in calls:
            with pytest.raises(ortcore.Fail, match="terminate"):
                call.result(60)
    options.terminate = False
    assert session.run(None, {"steps": 3}, options)[0] == 3


def test_ctrl_c_stops_a_loop_and_the_session_goes_on(open_on):
    session = open_on(counting_loop())
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        session.run(None, FOR_EVER)
    assert session.run(None, {"steps": 3})[0] == 3


def test_a_used_session_pickles(open_on):
    session = open_on(counting_loop())
    session.run(None, {"steps": 1})
    twin = pickle.loads(pickle.dumps(session))
    assert twin.get_providers() == session.get_providers()
    assert twin.run(None, {"steps": 3})[0] == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_children_work_or_name_the_fork(provider):
    printed, _ = python("-m", "tests.faults.forking", provider)
    assert printed.split() == [
        "inherited",
        "new",
        "async",
        "strict",
        "busy",
        "grandchild",
        "parent",
    ]


def test_a_missing_provider_warns_or_if_fallback_is_forbidden_fails():
    missing = "AbacusExecutionProvider"
    for _ in range(2):
        with pytest.warns(ortcore.FallbackWarning, match=missing):
            assert ortcore.InferenceSession(matmul(), providers=[missing]).get_providers() == [CPU]
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(ortcore.EPFail, match=missing):
        ortcore.InferenceSession(matmul(), options, [missing])


def test_a_session_keeps_neither_inputs_nor_outputs(open_on):
    session, x = open_on(matmul()), X.copy()
    (y,) = session.run(None, {"x": x})
    references = weakref.ref(x), weakref.ref(y)
    del x, y
    assert [reference() for reference in references] == [None, None]


def _resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def test_memory_levels_off_across_shapes(open_on):
    nodes = [make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4), make_node("Relu", ["c"], ["y"])]
    weights = {"w": np.ones((8, 8, 3, 3), np.float32)}
    session = open_on(make_model(nodes, {"x": (np.float32, [1, 8, "h", "w"])}, None, weights))
    used = []
    for heights in (range(40, 32, -1), range(32, 8, -1)):
        for height in heights:
            for width in range(40, 8, -1):
                session.run(None, {"x": np.ones((1, 8, height, width), np.float32)})
        used.append(_resident_mib())
    assert used[1] - used[0] < 30


DROPPING = """
import gc, json, sys
import psutil
import ortcore
from tests.core.api.support import matmul, whole

data, x = matmul(whole(1024, 1024)).SerializeToString(), whole(2, 1024)
process, used = psutil.Process(), []
for count in (5, 25):
    for _ in range(count):
        ortcore.InferenceSession(data, providers=sys.argv[1:]).run(None, {"x": x})
    gc.collect()
    used.append((process.memory_info().rss / 2**20, process.num_threads()))
print(json.dumps(used))
"""


def test_dropped_sessions_leave_no_memory_or_threads(provider):
    """In a new process: in this one, the heap's free pages depend on the tests before."""
    used = json.loads(python("-c", DROPPING, provider)[0])
    assert used[1][0] - used[0][0] < 40  # The weights of 25 sessions are 100 MiB.
    assert used[1][1] <= used[0][1] + 2
