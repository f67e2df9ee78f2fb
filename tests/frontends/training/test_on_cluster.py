"""Data-parallel training on real local Ray nodes, beside the same run on one."""

import numpy as np
import pytest

pytest.importorskip("ray", reason="the `cluster` extra is not installed")

from ortcore.training.onnxblock.loss import CrossEntropyLoss

from ortcore import errors
from ortcore.cluster import ClusterOptions, InferenceSession
from ortcore_cluster import sums
from tests.frontends.cluster.helpers import hosts_of, node_settings, running
from tests.frontends.training.runs import (
    DROPOUT,
    NUMPY,
    assert_all_close,
    assert_same_step,
    batch,
    mlp,
    model_of,
    normal,
    pair,
)


@pytest.fixture(scope="module")
def cluster():
    """The last test kills the second node."""
    node = {"cpus": 1, "env": node_settings()}
    with running(head=node, other=node) as cluster:
        yield cluster


def test_a_session_sums_more_feeds_than_one_node_adds_at_once(cluster):
    text = """(float[2] x, float[2] w) => (float[2] y, float[2] z, float[2] c)
        { y = Mul(x, w) z = Neg(x) c = Neg(k) }"""
    model, xs, w = model_of(text, {"k": np.float32([1, 2])}), normal(9, 2), normal(2)
    with InferenceSession(model, NUMPY, cluster_options=ClusterOptions(max_replicas=1)) as session:
        totals, rest = session.sum([{"x": x} for x in xs], ["y", "c"], shared={"w": w})
    assert_all_close(totals, {"y": xs.sum(0) * w, "c": [-9, -18]})
    np.testing.assert_array_equal([outputs["z"] for outputs in rest], -xs)


def test_training_equals_one_nodes_and_outlives_a_node(cluster, tmp_path, monkeypatch):
    """The gradients of `up` and `down` are large enough for the object store, which dies too."""
    added = sums._added

    def lose_the_node_first(*arguments):
        cluster.named["other"].kill()
        return added(*arguments)

    model = mlp(DROPOUT.replace("h =", "d =") + " u = MatMul(d, up) h = MatMul(u, down)")
    given = {
        "loss": CrossEntropyLoss(np.float32([1, 2, 5]), ignore_index=-100),
        "requires_grad": ["w1", "up", "down"],
        "frozen_params": ["b1"],
        "additional_output_names": ["y"],
    }
    with pair(tmp_path, model, **given) as runs:
        for seed, (rows, ignored) in enumerate([(7, []), (7, [0, 5]), (6, [0, 1, 2]), (1, [])]):
            x, labels = batch(seed, rows)
            labels[ignored] = -100
            assert_same_step(runs, x, labels)
        with pytest.raises(errors.InvalidArgument, match="99"):
            runs[0].module(batch()[0], np.full(6, 99))
        assert len(hosts_of(runs[0].module)) == 2

        monkeypatch.setattr(sums, "_added", lose_the_node_first)
        for seed in range(3):
            assert_same_step(runs, *batch(seed))
        assert len(hosts_of(runs[0].module)) == 1
