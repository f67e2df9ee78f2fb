"""Three real nodes with different plugins and 150 MB of budget each. The driver has only NumPy."""

import json
import os

import numpy as np
import onnxruntime
import pytest
import ray
from onnx.helper import make_node

import ortcore
from benchmarks import models
from ortcore import errors
from ortcore.cluster import ClusterOptions, InferenceSession, run_job
from ortcore.testing import make_model
from ortcore_cli import main
from tests.core.fakes import SecondDevice
from tests.frontends.cluster.helpers import (
    NUMPY,
    WIDTH,
    assert_all_released,
    hosts_of,
    mlp,
    node_settings,
    rows,
    running,
)

OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
pytest.importorskip("openvino", reason="the `openvino` extra is not installed")

OUTSIDE_PLUGIN = """
from ortcore.plugin import custom_op, hookimpl

@custom_op("outside")
def Double(x):
    return x + x

@hookimpl
def ortcore_operators():
    return [Double]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "outside.py").write_text(OUTSIDE_PLUGIN)
    (record := site / "outside-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[ortcore]\noutside = outside\n")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    plain = node_settings("outside", "150MB") | {"PYTHONPATH": path}
    with running(
        plain={"cpus": 2, "gpus": 2, "env": plain},
        intel={"cpus": 1, "gpus": 0, "env": node_settings("openvino", "150MB")},
        qualcomm={"cpus": 1, "gpus": 0, "env": node_settings("qnn", "150MB")},
    ) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def bare_driver(cluster, monkeypatch):
    monkeypatch.setenv("ORTCORE_PLUGINS", "numpy")
    yield
    assert_all_released()


def test_the_inventory_has_each_nodes_providers(cluster, capsys):
    assert main(["providers", "--address", cluster.address, "--json"]) == 0
    nodes = {node["id"]: node for node in json.loads(capsys.readouterr().out)["nodes"]}
    for name, node in cluster.named.items():
        entry = nodes[node.id]
        working = {provider["name"] for provider in entry["providers"] if provider["available"]}
        assert (OPENVINO in working) == (name == "intel")
        assert (entry["name"], entry["weight_budget"]) == (name, 150_000_000)
        assert entry["versions"]["ray"] == ray.__version__ and entry["memory_bytes"] > 0
    assert main(["providers", "--address", cluster.address]) == 0
    assert "weight budget 150.0 MB" in capsys.readouterr().out


def test_minilm_runs_where_openvino_is(cluster, minilm, monkeypatch):
    feed = models.feed("minilm", 2, 16)
    with InferenceSession(minilm, [OPENVINO]) as session:
        (found,) = session.run(None, feed)
        report = session.explain()
        assert session.get_providers() == [OPENVINO, "CPUExecutionProvider"]
    assert {(p.provider, p.host) for p in report.partitions} == {
        (OPENVINO, cluster.named["intel"].id)
    }
    assert "plain" in str(report) and "not used" in str(report)
    monkeypatch.delenv("ORTCORE_PLUGINS")
    (local,) = ortcore.InferenceSession(minilm, providers=[OPENVINO]).run(None, feed)
    np.testing.assert_allclose(found, local, atol=1e-5)


def test_vit_is_spread_within_the_budgets(cluster, exported):
    path, feed = exported("vit"), models.feed("vit")
    with InferenceSession(path) as session:
        (found,) = session.run(None, feed)
        report = session.explain().to_dict()
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    held = [
        sum(part["weight_bytes"] for part in report["partitions"] if part["host"] == node.id)
        for node in cluster.nodes
    ]
    assert max(held) <= 150e6 and 340e6 < sum(held) < 350e6
    assert len(report["stages"]) == 3


def test_too_little_budget_in_all_is_an_error_with_the_sizes():
    weights = {f"w{n}": np.zeros((1, 30_000_000), np.float32) for n in range(4)}
    nodes = [make_node("Add", [a, f"w{n}"], [b]) for n, (a, b) in enumerate(zip("xabc", "abcy"))]
    options = ortcore.SessionOptions()
    model = make_model(nodes, {"x": (np.float32, [1, 1])})
    for name, array in weights.items():
        model.graph.initializer.add(name=name, data_type=1, dims=array.shape)
        options.add_initializer(name, ortcore.OrtValue.ortvalue_from_numpy(array))
    with pytest.raises(errors.Fail, match=r"480\.0 MB of weights .* 450\.0 MB in all"):
        InferenceSession(model, sess_options=options)


def test_a_model_passes_between_a_qnn_node_and_an_openvino_node(cluster):
    pytest.importorskip("onnxruntime_qnn", reason="the `qnn` extra is not installed")
    model, reference = mlp([16, 16, 16])
    with InferenceSession(model, [(QNN, {"exclude_ops": "Tanh"}), OPENVINO]) as session:
        np.testing.assert_allclose(
            session.run(None, {"x": rows(2, 16)})[0], reference(rows(2, 16)), atol=1e-2
        )
        parts = session.explain().partitions
    assert [(part.provider, part.host, part.nodes[0].op_type) for part in parts] == [
        (QNN, cluster.named["qualcomm"].id, "MatMul"),
        (OPENVINO, cluster.named["intel"].id, "Tanh"),
    ] * 2


def test_an_operator_may_be_known_to_one_node_alone(cluster):
    nodes = [make_node("Double", ["x"], ["a"], domain="outside"), make_node("Tanh", ["a"], ["y"])]
    with InferenceSession(make_model(nodes, {"x": rows(2)}), [OPENVINO]) as session:
        (y,) = session.run(None, {"x": rows(2)})
        parts = session.explain().partitions
    np.testing.assert_allclose(y, np.tanh(2 * rows(2).astype(np.float64)), atol=1e-6)
    assert [(part.provider, part.host) for part in parts] == [
        (NUMPY, cluster.named["plain"].id),
        (OPENVINO, cluster.named["intel"].id),
    ]


def test_each_gpu_is_reserved_for_a_replica_of_its_own(cluster):
    class NeedsGpu(SecondDevice):
        @classmethod
        def unavailable(cls):
            context = ray.get_runtime_context()
            return None if context.get_node_id() == plain else "no GPU here"

    plain = cluster.named["plain"].id
    model, reference = mlp([WIDTH] * 3)
    with InferenceSession(model, [NeedsGpu]) as session:
        np.testing.assert_allclose(
            session.run(None, {"x": rows(2)})[0], reference(rows(2)), atol=1e-6
        )
        report = session.explain()
        assert hosts_of(session) == {plain} and [stage.replica for stage in report.stages] == [0, 1]
        assert [(host.cpus, host.gpus) for host in report.hosts if host.host == plain] == [(2, 2)]
        with InferenceSession(model, [NeedsGpu]) as second:
            for each in (session, second):
                calls = [
                    pipeline.workers[0].actor.gpu.remote() for pipeline in each._fleet.pipelines
                ]
                assert sorted(gpu["CUDA_VISIBLE_DEVICES"] for gpu in ray.get(calls)) == ["0", "1"]


def test_a_job_keeps_to_the_providers_that_it_began_with(tmp_path, out):
    np.save(path := tmp_path / "in.npy", rows(200))
    model, _ = mlp([WIDTH] * 2)
    with pytest.warns(errors.OrtcoreWarning, match="plain would use.*NumPy.*--mix-providers"):
        summary = run_job(model, path, out, progress=False)
    assert [node.name for node in summary.nodes] == ["intel"]
    max(out.glob("part-*")).unlink()
    manifest = out / "_manifest.json"
    manifest.write_text(manifest.read_text().replace(f"{OPENVINO} on CPU", f"{OPENVINO} on GPU"))
    with pytest.raises(errors.Fail, match=r"The job runs on.*on GPU"):
        run_job(model, path, out, progress=False)
    options = {"mix_providers": True, "cluster_options": ClusterOptions(max_replicas=1)}
    assert run_job(model, path, out, progress=False, **options).errors == 0


def test_a_provider_that_no_node_has_is_a_warning_and_a_wrong_option_an_error():
    model, _ = mlp([4, 4])
    with pytest.raises(errors.InvalidArgument, match=r"On node intel: .* no option 'speed'"):
        InferenceSession(model, [(OPENVINO, {"speed": 11})])
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(errors.Fail, match="plain is not used: Missing is not available"):
        InferenceSession(model, ["Missing"], sess_options=options)
    divided = ClusterOptions(cpus_per_actor=1, max_replicas=2)
    with pytest.warns(errors.FallbackWarning, match="Missing is on no free node"):
        session = InferenceSession(model, ["Missing", NUMPY], cluster_options=divided)
    with session:
        assert session.get_providers() == [NUMPY, "CPUExecutionProvider"]
        assert sum(host.cpus for host in session.explain().hosts) == 2
