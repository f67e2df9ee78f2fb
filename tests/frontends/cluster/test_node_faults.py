"""Nodes that join and die. The driver's node has no CPUs; each test adds those it needs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pyarrow.dataset
import pytest
import ray
from onnx.helper import make_node
from pyarrow import fs

from ortcore import errors
from ortcore.cluster import InferenceSession, run_job
from ortcore.testing import make_model
from ortcore_cluster.jobs import scanning
from tests.frontends.cluster.helpers import (
    LAYER_BYTES,
    NUMPY,
    WIDTH,
    eventually,
    hosts_of,
    live_actors,
    mlp,
    node_settings,
    read_table,
    rows,
    running,
    write_lines,
)
from tests.frontends.cluster.operators import Crash, calls_by_process, gate, options_with

HOOK = """
import os, pathlib, time

def wait(columns):
    while columns["id"][0] >= 120 and not os.path.exists("{folder}/open"):
        pathlib.Path("{folder}", f"waiting-{{os.getpid()}}").touch()
        time.sleep(0.05)
    return columns
"""
SETTINGS = node_settings(budget=4 * LAYER_BYTES)


@pytest.fixture(scope="module")
def cluster():
    with running(head={"cpus": 0, "env": SETTINGS}) as cluster:
        yield cluster


def have_workers(cluster, count):
    """Nodes outlive a test, since starting them takes most of its time."""
    live = [node for node in cluster.nodes[1:] if node.process.poll() is None]
    for node in live[count:]:
        node.kill()
    live = live[:count] + [cluster.add_node(cpus=1, env=SETTINGS) for _ in range(count - len(live))]
    eventually(lambda: ray.available_resources().get("CPU", 0) == count)
    return live


def job(model, x, folder, output=None, **options):
    np.savez(folder / "in.npz", x=x, id=np.arange(len(x)))
    output = output or folder / "out"
    return run_job(model, folder / "in.npz", output, providers=[NUMPY], progress=False, **options)


def assert_exactly_once(folder, x, reference):
    table = read_table(folder)
    assert table["id"].to_pylist() == list(range(len(x)))
    assert table["error"].null_count == len(x)
    np.testing.assert_allclose(table["y"].to_pylist(), reference(x), atol=1e-5)


def test_a_long_job_has_an_actor_for_each_core_until_one_of_them_dies(cluster, tmp_path):
    have_workers(cluster, 0)
    node = cluster.add_node(cpus=2, env=node_settings(budget="3GB"))
    (model, reference), x = mlp([WIDTH] * 2, "Gate"), rows(500)
    options = options_with(gate(tmp_path, free_calls=10))
    with ThreadPoolExecutor(1) as pool:
        try:
            work = pool.submit(job, model, x, tmp_path, batch_size=5, sess_options=options)
            eventually(lambda: [*calls_by_process(tmp_path).values()] == [11, 11] or work.done())
            both = {actor["Pid"] for actor in live_actors()}
            psutil.Process(min(both)).kill()
            eventually(lambda: len(calls_by_process(tmp_path)) == 3 or work.done())
            (successor,) = live_actors()
            assert len(both) == 2 and successor["Pid"] not in both
            eventually(lambda: "CPU" not in ray.available_resources())
        finally:
            (tmp_path / "open").touch()
        work.result()
    node.kill()
    assert_exactly_once(tmp_path / "out", x, reference)


def test_map_survives_a_node_and_says_why_when_too_few_are_left(cluster):
    nodes = {node.id: node for node in have_workers(cluster, 3)}
    model, reference = mlp([WIDTH] * 7)
    inputs = [rows(1000, seed=seed) for seed in range(20)]
    with InferenceSession(model, [NUMPY]) as session:
        victim = min(hosts_of(session))
        for at, (y,) in enumerate(session.map({"x": x} for x in inputs)):
            np.testing.assert_allclose(y, reference(inputs[at]), atol=1e-5)
            if at == 5:
                nodes.pop(victim).kill()
        assert at == 19 and hosts_of(session) == set(nodes)
        nodes.popitem()[1].kill()
        with pytest.raises(errors.Fail, match=r"(?s)surviving nodes cannot.*98\.3 kB.*65\.5 kB"):
            session.run(None, {"x": rows(1)})
    assert not live_actors()


def test_a_job_uses_a_node_that_joins_and_survives_one_that_dies(cluster, tmp_path):
    (first,) = have_workers(cluster, 1)
    (model, reference), x = mlp([WIDTH] * 2, "Gate"), rows(500)
    options = options_with(gate(tmp_path, free_calls=10))
    with ThreadPoolExecutor(1) as pool:
        try:
            work = pool.submit(job, model, x, tmp_path, batch_size=5, sess_options=options)
            eventually(lambda: 11 in calls_by_process(tmp_path).values() or work.done())
            second = cluster.add_node(cpus=1, env=SETTINGS)
            eventually(lambda: [*calls_by_process(tmp_path).values()] == [11, 11] or work.done())
            first.kill()
        finally:
            (tmp_path / "open").touch()
        summary = work.result()
    done = {node.host: node.rows for node in summary.nodes}
    assert 0 < done[first.id] <= 50 and done[first.id] + done[second.id] == 500
    assert not any(node.relayed for node in summary.nodes)
    assert_exactly_once(tmp_path / "out", x, reference)
    assert not live_actors()


def test_a_row_that_kills_its_worker_spoils_no_other(cluster, tmp_path):
    have_workers(cluster, 1)
    (model, reference), x = mlp([WIDTH] * 2, "Crash"), rows(6)
    x[3] *= 1e9
    assert job(model, x, tmp_path, batch_size=2, sess_options=options_with(Crash)).errors == 1
    found = read_table(tmp_path / "out").to_pylist()
    assert "killed its worker" in found.pop(3)["error"]
    np.testing.assert_allclose(
        [row["y"] for row in found], reference(np.delete(x, 3, 0)), atol=1e-5
    )


def test_a_job_between_buckets_has_the_same_bits_after_its_driver_and_a_node_are_killed(
    cluster, store, tmp_path, monkeypatch
):
    victim, _ = have_workers(cluster, 2)
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    onnx.save(make_model(nodes, {"x": (np.float32, ["n", "k"])}), model := tmp_path / "model.onnx")
    given = [{"id": n, "x": row[: 1 + n % 3].tolist()} for n, row in enumerate(rows(600, 3))]
    store.write("data/rows.jsonl", write_lines(tmp_path / "in.jsonl", given).read_bytes())
    (hook := tmp_path / "hook.py").write_text(HOOK.format(folder=tmp_path.as_posix()))
    source, options = store.uri("data/rows.jsonl"), {"before": f"{hook}:wait", "batch_size": 8}

    def run(name):
        return run_job(model, source, store.uri(f"data/{name}"), progress=False, **options)

    def waiting(count):
        eventually(lambda: len(list(tmp_path.glob("waiting-*"))) >= count)

    command = [sys.executable, "-m", "ortcore", "job", model, "--address", cluster.address]
    command += ["--input", source, "--output", store.uri("data/broken"), "--batch-size", "8"]
    with subprocess.Popen([*command, "--before", options["before"]]) as driver:
        try:
            waiting(1)
            listing = fs.FileSelector("data/broken")
            eventually(lambda: "/part-" in str(store.files.get_file_info(listing)))
        finally:
            driver.kill()
    eventually(lambda: not live_actors())
    have_workers(cluster, 2)
    # Files this small are otherwise scanned by the driver.
    monkeypatch.setattr(scanning, "_LOCAL_BYTES", 0)
    with ThreadPoolExecutor(1) as pool:
        try:
            before = len(list(tmp_path.glob("waiting-*")))
            work = pool.submit(run, "broken")
            waiting(before + 2)
            victim.kill()
        finally:
            (tmp_path / "open").touch()
        summary = work.result()
    assert summary.resumed and not any(node.relayed for node in summary.nodes)
    run("unbroken")
    assert store.contents("data/broken") == store.contents("data/unbroken")
    table = pyarrow.dataset.dataset("data/broken", filesystem=store.files).to_table()
    assert table["id"].to_pylist() == list(range(600)) and table["error"].null_count == 600


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a small file system needs root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_job_whose_disk_fills_resumes_when_there_is_room(cluster, tmp_path, small_disk):
    have_workers(cluster, 1)
    (model, reference), x = mlp([WIDTH] * 2), rows(2000)
    (small_disk / "ballast").write_bytes(os.urandom(800_000))
    with pytest.raises(errors.Fail, match="No space left"):
        job(model, x, tmp_path, small_disk / "out")
    assert not live_actors()
    done = read_table(small_disk / "out").num_rows
    (small_disk / "ballast").unlink()
    assert 0 < done == job(model, x, tmp_path, small_disk / "out").resumed
    assert_exactly_once(small_disk / "out", x, reference)
