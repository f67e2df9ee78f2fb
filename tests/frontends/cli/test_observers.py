"""Traces, memory profiles and dumps."""

import itertools
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

import ortcore
from benchmarks import models
from ortcore import errors
from ortcore.testing import assert_close, make_model, open_session
from ortcore_cli.tools.memory import memory_profile
from tests.core import fakes
from tests.core.fakes import NUMPY


def profiled(runtime, model, providers, folder):
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / runtime.__name__)
    return runtime.InferenceSession(model, options, providers=providers)


def events_of(session, category):
    return [e for e in json.loads(Path(session).read_text()) if e["cat"] == category]


def test_a_trace_has_onnx_runtimes_form(perceptron, feed, tmp_path):
    found = []
    for runtime, provider in ((ortcore, NUMPY), (onnxruntime, "CPUExecutionProvider")):
        session = profiled(runtime, perceptron.SerializeToString(), [provider], tmp_path)
        session.run(None, feed)
        nodes = events_of(session.end_profiling(), "Node")
        found.append(next(event for event in nodes if event["name"] == "tanh3_kernel_time"))
    ours, theirs = found
    assert {key: type(value) for key, value in ours.items()} == {
        k: type(v) for k, v in theirs.items()
    }
    for key in ("op_name", "input_type_shape", "output_type_shape", "output_size"):
        assert ours["args"][key] == theirs["args"][key]


@pytest.mark.parametrize(
    "providers",
    [[NUMPY], ["CPUExecutionProvider"], [fakes.fake(fakes.SecondDevice, ops={"Tanh"}), NUMPY]],
    ids=["numpy", "cpu", "copies"],
)
def test_node_events_are_leaves_within_their_run(perceptron, feed, providers, tmp_path):
    session = profiled(ortcore, perceptron, providers, tmp_path)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: session.run(None, feed), range(6)))
    path = session.end_profiling()
    runs = [event for event in events_of(path, "Session") if event["name"] == "model_run"]
    nodes = sorted(events_of(path, "Node"), key=lambda e: (e["tid"], e["ts"], e["dur"]))
    assert len(runs) == 6 and events_of(path, "Compile") and events_of(path, "Partition")
    assert sum(event["name"] == "product2_kernel_time" for event in nodes) == 6
    for before, after in itertools.pairwise(nodes):
        assert before["tid"] != after["tid"] or before["ts"] + before["dur"] <= after["ts"]
    for event in nodes:
        own = (run for run in runs if run["tid"] == event["tid"])
        assert any(
            r["ts"] <= event["ts"] and event["ts"] + event["dur"] <= r["ts"] + r["dur"] for r in own
        )
    copies = sum(event["args"]["op_name"] == "Memcpy" for event in nodes)
    assert copies == (6 * 7 if len(providers) > 1 else 0)


def test_a_trace_counts_memory_with_weights_apart(perceptron, feed, tmp_path):
    session = profiled(ortcore, perceptron, [NUMPY], tmp_path)
    session.run(None, feed)
    counters = [event["args"] for event in events_of(session.end_profiling(), "Memory")]
    assert {counter["weights"] for counter in counters} == {4 * 16 * 16 * 4}
    assert 2 <= max(counter["activations"] for counter in counters) / feed["x"].nbytes <= 3
    assert counters[-1]["activations"] == 0


def test_the_memory_profile_has_lifetimes_views_and_the_peak():
    nodes = [
        make_node("Neg", ["x"], ["a"]),
        make_node("Transpose", ["a"], ["view"]),
        make_node("Concat", ["x", "x"], ["double"], "join", axis=0),
        make_node("MatMul", ["double", "view"], ["y"], "product"),
    ]
    feed = {"x": np.ones((100, 1000), np.float32)}
    profile = memory_profile(make_model(nodes, feed), feed, [NUMPY])
    uses = {use.name: (use.bytes, use.first_step, use.last_step) for use in profile.tensors}
    assert uses == {
        "a": (400_000, 0, 3),
        "view": (0, 1, 1),
        "double": (800_000, 2, 3),
        "y": (80_000, 3, 3),
    }
    assert profile.tensors[1].reuse == "view of a"
    (host,) = profile.devices
    assert (host.peak_node, host.peak_bytes - host.scratch_bytes) == ("product", 1_280_000)
    assert [use.name for use in host.alive_at_peak] == ["double", "a", "y"]


def test_each_device_has_its_own_profile(perceptron, feed):
    providers = [fakes.fake(fakes.SecondDevice, ops={"MatMul"}), NUMPY]
    devices = memory_profile(perceptron, feed, providers).devices
    assert [(use.device, use.weight_bytes) for use in devices] == [("cpu:0", 0), ("fake:0", 4096)]


def test_the_reported_peak_is_the_measured_one(minilm):
    feed, session = models.feed("minilm", 2, 64), open_session(minilm, [NUMPY])
    session.run(None, feed)
    tracemalloc.start()
    session.run(None, feed)
    _, measured = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (host,) = memory_profile(minilm, feed, [NUMPY]).devices
    assert host.peak_bytes == pytest.approx(measured, rel=0.1)


def dumping(model, providers, folder, **filters):
    options = ortcore.SessionOptions()
    for key, value in {"dir": str(folder), **filters}.items():
        options.add_session_config_entry(f"debug.dump_{key}", value)
    return ortcore.InferenceSession(model, options, providers)


def dumped(folder):
    """Each node's name, inputs and outputs."""
    return [
        (
            node["node"],
            *(
                [np.load(folder / v["files"][0]) for v in node[side]]
                for side in ("inputs", "outputs")
            ),
        )
        for node in json.loads((folder / "index.json").read_text())["nodes"]
    ]


@pytest.mark.parametrize("provider", [NUMPY, "CPUExecutionProvider", fakes.SecondDevice])
def test_a_dump_has_the_chosen_nodes_of_each_run(perceptron, feed, provider, tmp_path):
    session = dumping(perceptron, [provider], tmp_path, nodes="product[13]", ops="Sin")
    for _ in range(2):
        assert len(session.run(None, feed)) == 1
    nodes = dumped(tmp_path / "run_0001")
    assert [name for name, _, _ in nodes] == ["product1", "product3"]
    for _, (a, b), outputs in nodes:
        assert_close(outputs, [a @ b])


def test_a_dump_reaches_into_bodies_and_keeps_names_out_of_paths(feed, tmp_path):
    counters = {"i": (np.int64, []), "go": (np.bool_, [])}
    negate = make_node("Neg", ["s"], ["t"], "../../escape")
    body = make_model([negate], {**counters, "s": feed["x"]}, ["go", "t"]).graph
    model = make_model([make_node("Loop", ["n", "", "x"], ["y"], body=body)], feed, None, {"n": 2})
    dumping(model, [NUMPY], tmp_path / "a/b", ops="Neg").run(None, feed)
    assert_close(
        [out for _, _, (out,) in dumped(tmp_path / "a/b/run_0000")], [-feed["x"], feed["x"]]
    )
    assert {path.parent.name for path in tmp_path.rglob("*.npy")} == {"run_0000"}


def test_a_filter_that_matches_nothing_is_an_error(perceptron, tmp_path):
    with pytest.raises(errors.InvalidArgument, match="Sofmax"):
        dumping(perceptron, [NUMPY], tmp_path, ops="Sofmax")
