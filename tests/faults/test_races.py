"""State that threads share. Events force each order, so none of these depends on timing."""

import contextlib
import gc
import importlib
import json
import os
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore.api.open_session import OpenSession
from ortcore.graph.collector import collector_paused
from ortcore.runtime.observers import trace
from tests.core.api.support import CPU, NUMPY, W, X, matmul, python, script
from tests.core.fakes import fake

# How long a thread that should be blocked is given to show that it is not.
GRACE = 0.2


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def held_at_first_call(monkeypatch, owner, name):
    """Makes a function's first call wait. Gives events for its arrival and for its release."""
    arrived, release, function = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*arguments):
        if not arrived.is_set():
            arrived.set()
            release.wait(60)
        return function(*arguments)

    monkeypatch.setattr(owner, name, held)
    return arrived, release


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_restored_by_the_last_pause_to_end(enabled):
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    try:
        gc.enable() if enabled else gc.disable()
        first.enter_context(collector_paused())
        second.enter_context(collector_paused())
        first.close()
        assert not gc.isenabled()
        second.close()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_pauses_that_keep_overlapping_do_not_hoard_garbage():
    with collector_paused():
        with collector_paused():
            cycle = threading.Event()
            cycle.itself, cycle = cycle, weakref.ref(cycle)
        assert cycle() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_forked_during_another_threads_pause_collects(tmp_path):
    program = """
        import gc, os, threading
        from ortcore.graph.collector import collector_paused

        @collector_paused()
        def build():
            paused.set()
            forked.wait()

        paused, forked = threading.Event(), threading.Event()
        threading.Thread(target=build).start()
        paused.wait()
        if not os.fork():
            print(gc.isenabled(), collector_paused()(gc.isenabled)(), gc.isenabled(), flush=True)
            os._exit(0)
        os.wait()
        forked.set()"""
    assert python(script(tmp_path, program))[0].split() == ["True", "False", "True"]


def failing(together=1):
    barrier = threading.Barrier(together)

    def execute(self, inner, inputs, run):
        barrier.wait(60)
        raise ortcore.EPFail("the device was reset")

    return fake(execute=execute)


def test_threads_that_meet_one_failure_rebuild_the_session_once(pool, monkeypatch):
    session = ortcore.InferenceSession(matmul(), providers=[failing(together=4)])
    arrived, release = held_at_first_call(monkeypatch, OpenSession, "with_providers")
    with pytest.warns(ortcore.FallbackWarning) as caught:
        calls = [pool.submit(session.run, None, {"x": X}) for _ in range(4)]
        arrived.wait(60)
        wait(calls, GRACE)
        release.set()
        for call in calls:
            assert_array_equal(call.result(60)[0], X @ W)
    assert sum("session moves" in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("ignore::ortcore.FallbackWarning")
def test_a_fallback_undoes_no_change_made_meanwhile(pool, monkeypatch):
    seen = []
    watching = fake(execute=lambda _, inner, x, run: seen.append(run.config) or inner(x, run))
    session = ortcore.InferenceSession(matmul(), providers=[failing()])
    arrived, release = held_at_first_call(monkeypatch, OpenSession, "with_providers")
    call = pool.submit(session.run, None, {"x": X})
    arrived.wait(60)
    changes = [
        pool.submit(session.set_providers, [watching, NUMPY]),
        pool.submit(session.set_ep_dynamic_options, {"power": "low"}),
    ]
    wait(changes, GRACE)
    release.set()
    for done in (call, *changes):
        done.result(60)
    session.run(None, {"x": X})
    assert session.get_providers() == [watching.name, NUMPY, CPU]
    assert seen[-1] == {"power": "low"}


@pytest.mark.parametrize("change", ["set_providers", "fallback", "pickle"])
def test_dynamic_options_outlast_the_providers(monkeypatch, change):
    session = ortcore.InferenceSession(matmul(), None, [failing() if change == "fallback" else CPU])
    session.set_ep_dynamic_options({"power": "low"})
    if change == "set_providers":
        session.set_providers([NUMPY])
    elif change == "pickle":
        session = pickle.loads(pickle.dumps(session))
    else:
        with warnings.catch_warnings(action="ignore"):
            session.run(None, {"x": X})
    monkeypatch.setattr(
        ortcore.planning.opening.ModelEngine, "run", lambda _, names, feed, run: run.config
    )
    assert session.run(None, {"x": X}) == {"power": "low"}


@pytest.mark.parametrize("method", ["explain", "get_provider_graph_assignment_info"])
def test_a_report_is_whole_though_the_providers_change_meanwhile(pool, monkeypatch, method):
    session = ortcore.InferenceSession(matmul(), providers=[NUMPY])
    arrived, release = held_at_first_call(
        monkeypatch, ortcore.planning.opening.ModelEngine, "explain"
    )
    report = pool.submit(getattr(session, method))
    arrived.wait(60)
    session.set_providers([NUMPY])
    release.set()
    assert NUMPY in str(report.result(60))


def test_threads_that_end_one_profile_get_one_file(pool, monkeypatch, tmp_path):
    options = ortcore.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "p")
    session = ortcore.InferenceSession(matmul(), options, [NUMPY])
    arrived, release = held_at_first_call(monkeypatch, trace, "write_trace")
    first = pool.submit(session.end_profiling)
    arrived.wait(60)
    wait([second := pool.submit(session.end_profiling)], GRACE)
    release.set()
    assert {first.result(60), second.result(60)} == set(map(str, tmp_path.iterdir()))
    assert first.result() == second.result() and json.loads(Path(first.result()).read_text())


def test_profiles_of_one_millisecond_get_a_file_each(pool, monkeypatch, tmp_path):
    arrived, release = held_at_first_call(monkeypatch, trace, "write_trace")
    first = pool.submit(trace.Profiler(origin=10**18).finish, str(tmp_path / "p"))
    arrived.wait(60)
    second = trace.Profiler(origin=10**18).finish(str(tmp_path / "p"))
    release.set()
    assert first.result(60) != second


def test_events_that_are_added_during_a_take_are_kept():
    profiler = trace.Profiler()
    profiler.add({"taken": profiler.take()} for _ in range(1))
    assert profiler.take() == [{"taken": []}]


def test_a_dump_leaves_the_shared_graph_alone(tmp_path):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("debug.dump_dir", str(tmp_path))
    session = ortcore.InferenceSession(matmul(), options, [NUMPY])
    session.set_providers([NUMPY])
    assert len(session.run(None, {"x": X})) == 1


def test_a_check_hides_no_other_threads_fallback(pool, monkeypatch):
    check = importlib.import_module("ortcore_cli.tools.check")
    arrived, release = held_at_first_call(monkeypatch, check, "trace_errors")
    with warnings.catch_warnings(action="error"):
        result = pool.submit(check.check, matmul(), {"x": X}, [NUMPY])
        arrived.wait(60)
        try:
            with pytest.raises(ortcore.FallbackWarning):
                ortcore.InferenceSession(matmul(), providers=["AbsentExecutionProvider"])
        finally:
            release.set()
        assert result.result(60).ok
