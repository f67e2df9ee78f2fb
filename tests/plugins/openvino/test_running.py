"""Variants for recurring shapes, the cache, saved models and profiles."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import ortcore
from ortcore.errors import InvalidArgument, OrtcoreError
from ortcore_openvino import device
from ortcore_openvino.running import compiler, specializer, variants
from tests.plugins.openvino.support import (
    OPENVINO,
    Nodes,
    check,
    floats,
    notes,
    session_for,
    settle,
)


def embedder(seed=0, rows=50):
    g = Nodes()
    vectors = g.Gather(floats(rows, 256, seed=seed), "ids", name="lookup")
    g.Relu(g.Add(g.MatMul(vectors, floats(256, 256, seed=1) / 16, name="product"), floats(256)))
    return g.model({"ids": (np.int64, [None])})


def ids(length):
    return {"ids": np.arange(length) % 50}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """On a busy machine, a call could seem too slow to gain from fixed shapes."""
    monkeypatch.setattr(specializer, "_SLOWEST_SECONDS_A_NODE", 1e3)


@pytest.fixture
def builds(monkeypatch):
    """The networks that were compiled, and not read from a cache."""
    orders, build = [], compiler.Compiler._build

    def recording(self, order):
        orders.append(order)
        return build(self, order)

    monkeypatch.setattr(compiler.Compiler, "_build", recording)
    return orders


def specializing(model, **options):
    return session_for(model, specialize_after=4, **options)


def repeat(session, length, times=4):
    for _ in range(times):
        session.run(None, ids(length))
    settle(session)


def test_a_recurring_shape_is_specialized_and_still_checked():
    session = specializing(model := embedder())
    repeat(session, 7, 3)
    assert "specialized" not in notes(session)
    repeat(session, 7, 1)
    assert "specialized for input shapes [7]" in notes(session)
    for length in (7, 8):
        check(session, model, ids(length))
    with pytest.raises(InvalidArgument, match="lookup"):
        session.run(None, {"ids": np.full(7, 50)})


def test_shapes_that_seldom_recur_compile_nothing(builds):
    session = specializing(embedder())
    for length in [*range(1, 13)] * 8:
        repeat(session, length, 1)
    assert len(builds) == 1


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), (2**20, 0), (3 * 2**20, 2), (2**30, 4)])
def test_variants_stay_within_the_budget(budget, kept):
    session = specializing(embedder(), specialize_bytes=budget)
    for length in range(1, 7):
        repeat(session, length)
    assert notes(session).count("specialized") == kept


def test_a_variant_that_is_no_longer_used_gives_way():
    session = specializing(embedder(), specialize_bytes=2 * 2**20)
    repeat(session, 3)
    for _ in range(6):
        repeat(session, 5, 100)
    assert "[5]" in notes(session) and "[3]" not in notes(session)


@pytest.mark.parametrize(("length", "fits_alone"), [(500, True), (1000, False)])
def test_a_variant_larger_than_foreseen_waits_for_room(length, fits_alone, builds):
    session = specializing(embedder(), specialize_bytes=3 * 2**20)
    repeat(session, 3)
    repeat(session, length)
    assert len(builds) == 3 and f"[{length}]" not in notes(session)
    for _ in range(6):
        repeat(session, length, 100)
    assert (f"[{length}]" in notes(session)) == fits_alone
    assert len(builds) == 3 + fits_alone


@pytest.mark.parametrize(("seconds", "gives_way"), [(0.001, False), (1.0, True)])
def test_a_variant_gives_way_sooner_to_slow_calls(seconds, gives_way, monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(0, seconds).__next__)
    monkeypatch.setattr(variants, "time", clock)
    session = specializing(embedder(), specialize_bytes=2 * 2**20)
    repeat(session, 3)
    for _ in range(6):
        repeat(session, 5)
    assert "[3]" in notes(session)
    for _ in range(6):
        repeat(session, 5)
    assert ("[5]" in notes(session)) == gives_way


@pytest.mark.parametrize("rows", [50, 5000])
def test_the_cache_spares_compiling_and_keeps_the_checks(tmp_path, builds, rows):
    model = embedder(rows=rows)
    for _ in range(2):
        session = specializing(model, cache_dir=tmp_path)
        check(session, model, ids(3))
        repeat(session, 3)
        check(session, model, ids(3))
        with pytest.raises(InvalidArgument, match="lookup"):
            session.run(None, {"ids": np.array([rows])})
    assert len(builds) == 2


def test_the_cache_holds_no_copy_of_a_large_table(tmp_path):
    session_for(embedder(rows=5000), cache_dir=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2**20


def test_the_cache_misses_other_weights_options_and_damage(tmp_path, builds):
    session_for(embedder(), cache_dir=tmp_path)
    (blob,) = tmp_path.iterdir()
    check(session_for(other := embedder(seed=1), cache_dir=tmp_path), other, ids(3))
    session_for(embedder(), cache_dir=tmp_path, precision="BF16")
    blob.write_bytes(blob.read_bytes()[:1000] + b"damage" + blob.read_bytes()[1006:])
    check(session_for(embedder(), cache_dir=tmp_path), embedder(), ids(3))
    assert len(builds) == 4


def test_the_session_config_may_name_the_cache(tmp_path):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(tmp_path))
    ortcore.InferenceSession(embedder(), options, [OPENVINO])
    assert len(list(tmp_path.iterdir())) == 1


def test_a_saved_model_runs_without_compiling_or_says_why_not(tmp_path, builds):
    model, path, options = embedder(rows=5000), tmp_path / "saved.onnx", ortcore.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(path))
    ortcore.InferenceSession(model, options, [OPENVINO])
    builds.clear()
    session = ortcore.InferenceSession(path)
    check(session, model, ids(6))
    assert not builds
    with pytest.raises(InvalidArgument, match="lookup"):
        session.run(None, {"ids": np.array([5000])})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device.Target, "identity", lambda _: ["1999.1", "another CPU"])
        with pytest.raises(OrtcoreError, match=r"compiled for OpenVINO .* has 1999\.1"):
            ortcore.InferenceSession(path)


def test_a_profile_names_nodes_in_spans_that_do_not_overlap(tmp_path):
    options = ortcore.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ortcore.InferenceSession(embedder(), options, [OPENVINO])
    session.run(None, ids(2000))
    with open(session.end_profiling()) as file:
        events = json.load(file)
    spans = sorted((e for e in events if e.get("cat") == "Node"), key=lambda event: event["ts"])
    (run,) = [event for event in events if event["name"] == "model_run"]
    assert {span["args"]["op_name"] for span in spans} == {"Gather", "MatMul"}
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in itertools.pairwise(spans))
    assert 0 < sum(span["dur"] for span in spans) <= run["dur"]
