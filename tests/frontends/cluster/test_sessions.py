"""Sessions on two real one-CPU nodes that can each hold four small layers."""

import gc
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from onnx.helper import make_node

from ortcore import errors
from ortcore.cluster import BatchPredictor, ClusterOptions, InferenceSession
from ortcore.testing import make_model
from tests.frontends.cluster.helpers import (
    LAYER_BYTES,
    NUMPY,
    WIDTH,
    assert_all_released,
    assert_answers,
    eventually,
    hosts_of,
    is_running,
    layers,
    live_actors,
    lookup_model,
    mlp,
    node_settings,
    records,
    rows,
    running,
)
from tests.frontends.cluster.operators import Crash, calls_by_process, gate, meeting, options_with

LARGE, reference = mlp([WIDTH] * 7)
ONE_REPLICA = ClusterOptions(max_replicas=1)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    node = {"cpus": 1, "env": node_settings(budget=4 * LAYER_BYTES)}
    with running(a=node, b=node) as cluster:
        yield cluster


def assert_right(outputs, x, reference=reference):
    np.testing.assert_allclose(outputs[0], reference(x), atol=1e-5)


@pytest.fixture(scope="class")
def session(cluster):
    with InferenceSession(LARGE, [NUMPY], cluster.address) as session:
        yield session
    assert_all_released()


class TestTwoStages:
    def test_explain_has_hosts_bytes_and_reasons(self, session, cluster):
        assert_right(session.run(None, {"x": rows(5)}), rows(5))
        report = json.loads(json.dumps(session.explain().to_dict()))
        assert [part["host"] for part in report["partitions"]] == [n.id for n in cluster.nodes]
        assert [part["weight_bytes"] for part in report["partitions"]] == [3 * LAYER_BYTES] * 2
        assert [(hop["bytes"], hop["measured"]) for hop in report["transfers"]] == [(1280, True)]
        assert "sends 1.3 kB to stage 2" in str(session.explain())
        assert "budgets" in report["stages"][0]["reason"]

    def test_actors_hold_their_cpus(self, session):
        assert len(live_actors()) == 2
        eventually(lambda: not ray.available_resources().get("CPU"))

    def test_tensors_do_not_pass_through_the_driver(self, session, monkeypatch):
        fetched, get = [], ray.get
        monkeypatch.setattr(ray, "get", lambda *a, **k: fetched.append(get(*a, **k)) or fetched[-1])
        (y,) = session.run(["y"], {"x": rows(5000)})
        assert_right([y], rows(5000))
        assert sorted(list(reply.results) for reply in fetched) == [[], ["y"]]
        assert y.flags.writeable

    def test_threads_get_their_own_answers(self, session):
        inputs = [rows(1 + n % 3, seed=n) for n in range(40)]
        with ThreadPoolExecutor(8) as pool:
            for x, outputs in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs)):
                assert_right(outputs, x)

    def test_map_is_ordered_lazy_and_safe_from_a_reused_buffer(self, session):
        taken, buffer = [], rows(2)

        def feeds():
            for seed in itertools.count():
                taken.append(seed)
                buffer[:] = rows(2, seed=seed)
                yield {"x": buffer}

        for seed, outputs in zip(range(20), session.map(feeds())):
            assert_right(outputs, rows(2, seed=seed))
            assert len(taken) == seed + 4

    def test_map_raises_a_bad_feeds_error_in_its_turn(self, session):
        stream = session.map([{"x": rows(1)}, {"x": rows(1, 3)}, {"x": rows(1)}])
        assert_right(next(stream), rows(1))
        with pytest.raises(errors.InvalidArgument, match="invalid dimensions"):
            next(stream)
        assert list(session.map([])) == []

    @pytest.mark.parametrize(
        ("names", "feed", "message"),
        [
            (None, {}, "Required inputs"),
            (None, {"x": rows(1), "z": 1}, "Invalid input name: z"),
            (["z"], {"x": rows(1)}, "Invalid output name: z"),
            (None, {"x": rows(1).astype(int)}, "Unexpected input data type"),
        ],
    )
    def test_bad_calls_fail_as_local_ones_do(self, session, names, feed, message):
        with pytest.raises(errors.InvalidArgument, match=message):
            session.run(names, feed)

    def test_a_full_object_store_is_named_and_costs_no_replica(self, session, monkeypatch):
        def get(*_, **__):
            raise ray.exceptions.OutOfDiskError

        pipelines = session._fleet.pipelines
        with monkeypatch.context() as patch, pytest.raises(errors.Fail, match="store is full"):
            patch.setattr(ray, "get", get)
            session.run(None, {"x": rows(1)})
        assert session._fleet.pipelines == pipelines

    def test_a_killed_actor_is_replaced_during_map(self, session):
        inputs = [rows(2, seed=seed) for seed in range(20)]
        for at, outputs in enumerate(session.map({"x": x} for x in inputs)):
            assert_right(outputs, inputs[at])
            if at == 3:
                psutil.Process(live_actors()[0]["Pid"]).kill()
        assert at == 19 and len(live_actors()) == 2

    def test_state_that_crosses_stages_outlives_a_bad_call_and_a_killed_actor(self, session):
        x = rows(2)
        with session.stateful({"y": "x"}) as state, session.stateful({"y": "x"}) as other:
            (y,) = state.run(["y"], {"x": x})
            assert_right([y], rows(2))
            x[:] = y[:] = 0  # The state has its own copy.
            assert other.run(None, {"x": rows(3, seed=1)}) == []
            with pytest.raises(errors.InvalidArgument, match="invalid dimensions"):
                state.run(["y"], {"x": rows(1, 3)})
            psutil.Process(live_actors()[0]["Pid"]).kill()
            assert_right(state.run(["y"], {}), reference(rows(2)))
            assert_right(other.run(["y"], {}), reference(rows(3, seed=1)))
            assert_right(state.run(["y"], {"x": rows(1)}), rows(1))
        with pytest.raises(errors.Fail, match="closed"):
            state.run(["y"], {})
        with pytest.raises(errors.InvalidArgument, match="Invalid output name: z"):
            session.stateful({"z": "x"})
        with pytest.raises(errors.InvalidArgument, match="Required inputs"):
            session.stateful({"y": "x"}).run(None, {})

    def test_a_second_session_shares_the_first_ones_cpus(self, session):
        nodes = [make_node("Gather", ["x", "at"], ["y"], "pick")]
        inputs = {"x": (np.float32, [3]), "at": (np.int64, [])}
        model = make_model(nodes, inputs, ["y", "x", "c"], {"c": [7]})
        x = np.arange(3, dtype=np.float32)
        with InferenceSession(model, [NUMPY], cluster_options=ONE_REPLICA) as second:
            with pytest.raises(errors.InvalidArgument, match="Gather node 'pick'"):
                second.run(None, {"x": x, "at": 5})
            outputs = second.run(None, {"x": x, "at": 2})
        assert [value.tolist() for value in outputs] == [2, [0, 1, 2], [7]]
        assert not np.shares_memory(outputs[1], x)
        assert_right(session.run(None, {"x": rows(1)}), rows(1))


def test_branches_run_side_by_side_and_are_profiled_on_one_timeline(tmp_path):
    (left, a, first), (right, b, second) = (layers("x", name, [WIDTH] * 5) for name in "ab")
    for nodes, me, other in ((left, "a", "b"), (right, "b", "a")):
        nodes.insert(
            1, make_node("Meet", [f"{me}.p0"], [f"{me}.met"], domain="test", me=me, other=other)
        )
        nodes[2].input[0] = f"{me}.met"
    nodes = [*left, *right, make_node("Add", ["a", "b"], ["y"])]
    model = make_model(nodes, {"x": (np.float32, ["n", WIDTH])}, None, a | b)
    options = options_with(meeting(tmp_path))
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    with InferenceSession(model, [NUMPY], sess_options=options) as session:
        for _ in range(2):
            assert_right(session.run(None, {"x": rows(2)}), rows(2), lambda x: first(x) + second(x))
        events = json.loads(Path(session.end_profiling()).read_text())
        hosts = hosts_of(session)
    runs = [event for event in events if event["name"] == "model_run"]
    leaves = [event for event in events if event["cat"] == "Node"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert len(runs) == 2 and len(leaves) == 2 * len(nodes)
    assert {names[leaf["pid"]].split("(")[1][:-1] for leaf in leaves} == hosts
    # Clocks are matched only to within half a round trip, which a busy machine stretches.
    assert all(
        runs[0]["ts"] - 1e5 < leaf["ts"] < runs[1]["ts"] + runs[1]["dur"] + 1e5 for leaf in leaves
    )


def test_map_uses_every_replica_and_close_ends_it(tmp_path):
    model, _ = mlp([WIDTH] * 2, "Gate")
    session = InferenceSession(model, [NUMPY], sess_options=options_with(gate(tmp_path)))
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(list, session.map([{"x": rows(1)}] * 9))
        eventually(lambda: len(calls_by_process(tmp_path)) == 2)
        workers = [psutil.Process(pid) for pid in calls_by_process(tmp_path)]
        session.close()
        with pytest.raises(errors.Fail, match="closed"):
            stream.result()
    session.close()
    assert len(hosts_of(session)) == 2
    with pytest.raises(errors.Fail, match="closed"):
        session.run(None, {"x": rows(1)})
    assert_all_released()
    eventually(lambda: not any(map(is_running, workers)))


def test_a_batch_that_kills_every_worker_is_given_up():
    model, reference = mlp([WIDTH] * 2, "Crash")
    session = InferenceSession(
        model, [NUMPY], sess_options=options_with(Crash), cluster_options=ONE_REPLICA
    )
    with pytest.raises(errors.Fail, match="Each replica that was given this batch was lost"):
        session.run(None, {"x": rows(1) * 1e9})
    assert_right(session.run(None, {"x": rows(1)}), rows(1), reference)
    del session
    gc.collect()
    eventually(lambda: not live_actors() and ray.available_resources().get("CPU") == 2)


def test_a_worker_that_hangs_is_replaced(tmp_path):
    model, reference = mlp([WIDTH] * 2, "Gate")
    options = options_with(gate(tmp_path, free_calls=1))
    with InferenceSession(
        model, [NUMPY], sess_options=options, cluster_options=ONE_REPLICA
    ) as session:
        assert_right(session.run(None, {"x": rows(1)}), rows(1), reference)
        # The test backdates the call instead of waiting out a limit.
        hung = session._fleet.pipelines[0]
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(session.run, None, {"x": rows(1)})
            eventually(lambda: 2 in calls_by_process(tmp_path).values())
            hung.last_answer = next(iter(hung.in_flight)).sent = -1e9
            assert_right(call.result(), rows(1), reference)
    assert "run_timeout" in hung.fault


def test_cpus_that_other_work_holds_are_named(cluster):
    hog = ray.remote(num_cpus=1)(type("Hog", (), {"start": lambda self: None})).remote()
    try:
        ray.get(hog.start.remote())
        eventually(lambda: ray.available_resources().get("CPU") == 1)
        with pytest.raises(errors.Fail, match="is not used: no CPU is free"):
            InferenceSession(LARGE, [NUMPY], cluster_options=ClusterOptions(resource_timeout=0.1))
    finally:
        ray.kill(hog)
    assert_all_released()


def test_part_of_a_cpu_is_enough(cluster):
    hog = ray.remote(num_cpus=0.5)(type("Hog", (), {"start": lambda self: None})).remote()
    try:
        ray.get(hog.start.remote())
        eventually(lambda: ray.available_resources().get("CPU") == 1.5)
        with InferenceSession(LARGE, [NUMPY]) as session:
            assert_right(session.run(None, {"x": rows(1)}), rows(1))
            assert sorted(host.cpus for host in session.explain().hosts) == [0.5, 1]
    finally:
        ray.kill(hog)
    assert_all_released()


def test_another_address_is_refused_while_connected():
    with pytest.raises(errors.InvalidArgument, match="is connected to the Ray cluster at"):
        InferenceSession(LARGE, address="127.0.0.1:1")


def test_the_adapter_works_in_ray_data():
    pytest.importorskip("pandas", reason="Ray Data needs pandas")
    given = records(12)
    dataset = ray.data.from_items(given, override_num_blocks=1).map_batches(
        BatchPredictor,
        fn_constructor_args=(lookup_model().SerializeToString(), [NUMPY]),
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=6,
    )
    assert_answers(sorted(dataset.take_all(), key=lambda row: row["id"]), given)
