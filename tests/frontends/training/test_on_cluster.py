"""Data-parallel training on real local Ray nodes, beside the same run on one."""

import contextlib
import warnings

import numpy as np
import pytest

pytest.importorskip("ray", reason="the `cluster` extra is not installed")

from ortcore.training.onnxblock import blocks, loss

from ortcore import errors
from ortcore.cluster import InferenceSession
from ortcore.training import api, onnxblock
from ortcore_cluster import sums
from tests.frontends.cluster.helpers import node_settings, running
from tests.frontends.training.runs import (
    BATCH_NORM,
    CLASSES,
    DROPOUT,
    NUMPY,
    Run,
    assert_all_close,
    batch,
    generate,
    mlp,
    model_of,
    normal,
)

SGD = onnxblock.optim.SGD(momentum=0.5)


@pytest.fixture(scope="module")
def cluster():
    """The last test kills the second node."""
    node = {"cpus": 1, "env": node_settings()}
    with running(head=node, other=node) as cluster:
        yield cluster


@contextlib.contextmanager
def pair(folder, model=None, **given):
    """A run on the cluster, and the same on one node."""
    generate(folder, model, optimizer=SGD, **given)
    runs = Run(folder, kind=api.ClusterModule, providers=NUMPY), Run(folder, providers=NUMPY)
    for run in runs:
        run.optimizer.set_learning_rate(0.05)
    with runs[0].module, warnings.catch_warnings():
        warnings.simplefilter("error", errors.FallbackWarning)
        yield runs


def assert_same_step(runs, *inputs):
    found, expected = (run.step(*inputs) for run in runs)
    for a, b in zip(found, expected) if isinstance(found, tuple) else [(found, expected)]:
        np.testing.assert_allclose(a, b, 1e-5, 1e-5, strict=True)
    assert_all_close(runs[0].weights(), runs[1].weights())


class Root(onnxblock.Block):
    def build(self, y):
        return blocks.Pow(0.5)(loss.MSELoss()(y))


class Mixed(onnxblock.Block):
    def build(self, y):
        return blocks.Add()(loss.CrossEntropyLoss()(y), loss.MSELoss()(y))


def test_unequal_shards_ignored_labels_dropout_and_accumulation(cluster, tmp_path):
    given = {
        "loss": loss.CrossEntropyLoss(np.float32([1, 2, 5]), ignore_index=-100),
        "requires_grad": ["w1", "w2"],
        "frozen_params": ["b1"],
        "additional_output_names": ["y"],
    }
    with pair(tmp_path, mlp(DROPOUT), **given) as runs:
        for seed, (rows, ignored) in enumerate([(7, []), (7, [0, 5]), (6, [0, 1, 2]), (1, [])]):
            x, labels = batch(seed, rows)
            labels[ignored] = -100
            assert_same_step(runs, x, labels)
        for run in runs:
            run.state.parameters["b1"].data += 1
            run.module(*batch(8))
        assert_same_step(runs, *batch(9))
        with pytest.raises(errors.InvalidArgument):
            runs[0].module(batch()[0], np.full(6, 99))
        assert_same_step(runs, *batch(10))
        assert len({part.host for part in runs[0].module.explain().partitions}) == 2


def test_a_loss_that_sums(cluster, tmp_path):
    with pair(tmp_path, loss=loss.L1Loss("sum")) as runs:
        assert_same_step(runs, batch(rows=7)[0], normal(7, CLASSES))


def test_what_shards_cannot_add_up_to_runs_on_one_node(cluster, tmp_path):
    (x, labels), target = batch(), normal(6, CLASSES)
    with pair(tmp_path, loss=Root()) as runs, pytest.warns(errors.FallbackWarning, match="mixes"):
        assert_same_step(runs, x, target)
    with pair(tmp_path, mlp(BATCH_NORM)) as runs, pytest.warns(match="exact=False"):
        assert_same_step(runs, x, labels)
    with pair(tmp_path, loss=Mixed()) as runs:
        assert_same_step(runs, x, labels, target)
        with pytest.warns(errors.FallbackWarning, match="count different rows"):
            assert_same_step(runs, x, np.array([-1, -1, 0, 1, 2, 0]), target)


def test_without_exactness_each_shard_has_its_own_statistics(cluster, tmp_path):
    generate(tmp_path, mlp(BATCH_NORM))
    run, (x, labels) = Run(tmp_path, kind=api.ClusterModule, providers=NUMPY, exact=False), batch()
    halves = [Run(tmp_path, providers=NUMPY) for _ in range(2)]
    losses = [
        half.module(x[rows], labels[rows]) for half, rows in zip(halves, np.arange(6).reshape(2, 3))
    ]
    with run.module:
        np.testing.assert_allclose(run.module(x, labels), np.mean(losses), 1e-5)
    for read in (Run.weights, Run.gradients):
        first, second = map(read, halves)
        assert_all_close(read(run), {name: (first[name] + second[name]) / 2 for name in first})


def test_a_session_sums_more_feeds_than_one_node_adds_at_once(cluster):
    text = """(float[2] x, float[2] w) => (float[2] y, float[2] z, float[2] c)
        { y = Mul(x, w) z = Neg(x) c = Neg(k) }"""
    xs, w = normal(9, 2), normal(2)
    with InferenceSession(model_of(text, {"k": np.float32([1, 2])}), NUMPY) as session:
        totals, rest = session.sum([{"x": x} for x in xs], ["y", "c"], shared={"w": w})
    assert_all_close(totals, {"y": xs.sum(0) * w, "c": [-9, -18]})
    np.testing.assert_array_equal([outputs["z"] for outputs in rest], -xs)


def test_training_goes_on_after_a_node_is_lost_with_its_gradients(cluster, tmp_path, monkeypatch):
    added = sums._added

    def lose_the_node_first(*arguments):
        cluster.named["other"].kill()
        return added(*arguments)

    # Large enough for the object store, which dies with its node.
    text = "(float[n,200] x) => (float[n,200] y) { y = MatMul(x, w) }"
    with pair(tmp_path, model_of(text, {"w": normal(200, 200) / 10}), requires_grad=["w"]) as runs:
        for seed in range(4):
            if seed == 1:
                monkeypatch.setattr(sums, "_added", lose_the_node_first)
            assert_same_step(runs, normal(5, 200, seed=seed), np.arange(5))
        assert len({part.host for part in runs[0].module.explain().partitions}) == 1
