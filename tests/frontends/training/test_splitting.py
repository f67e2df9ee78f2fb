"""Which batches are split and how their shards are weighed, on replicas within this process."""

import numpy as np
import pytest
from ortcore.training.onnxblock import blocks, loss

import ortcore.cluster
from ortcore import InferenceSession
from ortcore.errors import FallbackWarning
from ortcore.training import api, onnxblock
from tests.frontends.training.runs import (
    BATCH_NORM,
    CLASSES,
    NUMPY,
    Run,
    assert_all_close,
    assert_same_step,
    batch,
    generate,
    mlp,
    normal,
    pair,
)

(X, LABELS), TARGET = batch(rows=7), normal(7, CLASSES)


@pytest.fixture(autouse=True)
def shards(monkeypatch):
    """The number of shards in each call."""
    counts = []

    class Replicas:
        def __init__(self, model, providers, **_):
            self.session = InferenceSession(model, providers=providers)

        def replicas(self):
            return 3

        def sum(self, feeds, summed, shared, weigh):
            counts.append(len(feeds))
            names = [output.name for output in self.session.get_outputs()]
            outputs = [dict(zip(names, self.session.run(None, feed | shared))) for feed in feeds]
            terms = [pair for pair in zip(weigh(outputs), outputs) if pair[0]]
            return {name: sum(w * found[name] for w, found in terms) for name in summed}, outputs

        def close(self):
            pass

    monkeypatch.setitem(vars(ortcore.cluster), "InferenceSession", Replicas)
    return counts


class Built(onnxblock.Block):
    def __init__(self, build):
        self.function = build

    def build(self, y):
        return self.function(y)


def total(x):
    return blocks.ReduceSum(keepdims=False)(x)


def masked_mean(y):
    mask = blocks.Abs()(blocks.InputLike(y)("mask"))
    return blocks.Div()(total(blocks.Mul()(y, mask)), total(mask))


def penalized(y):
    return blocks.Add()(loss.MSELoss()(y), blocks.ReduceAllL2()("w1"))


def mixed(y):
    return blocks.Add()(loss.CrossEntropyLoss()(y), loss.MSELoss()(y))


@pytest.mark.parametrize(
    "given", [loss.L1Loss("sum"), loss.MSELoss("none"), Built(masked_mean), Built(penalized)]
)
def test_sums_and_means_are_split(tmp_path, shards, given):
    with pair(tmp_path, loss=given) as runs:
        assert_same_step(runs, X, TARGET)
    assert shards[-1] == 3


def test_accumulation_and_a_change_of_frozen_weights(tmp_path, shards):
    with pair(tmp_path, requires_grad=["w1"], frozen_params=["b1"]) as runs:
        for run in runs:
            run.module(*batch(1))
            run.state.parameters["b1"].data += 1
        assert_same_step(runs, X, LABELS)
    assert shards[-1] == 3


def test_a_trial_on_ignored_labels_is_made_again(tmp_path, shards):
    with pair(tmp_path) as runs:
        assert_same_step(runs, X, np.array([-1] * 5 + [0, 1]))
        assert shards[-1] == 1
        assert_same_step(runs, X, LABELS)
    assert shards[-1] == 3


@pytest.mark.parametrize(
    ("model", "given", "targets", "words"),
    [
        (mlp(), Built(lambda y: blocks.Pow(0.5)(loss.MSELoss()(y))), [TARGET], "mixes rows"),
        (mlp("h = Softmax<axis = 0>(t)"), loss.MSELoss(), [TARGET], "mixes rows"),
        (mlp(BATCH_NORM), loss.MSELoss(), [TARGET], "BatchNormalization.*exact=False"),
        (mlp(batch=7), loss.MSELoss(), [TARGET], "fixes the size"),
        (mlp(), Built(mixed), [np.array([-1, 0, 0, 1, 2, 0, 1]), TARGET], "count different rows"),
    ],
)
def test_what_shards_do_not_add_up_to_runs_whole(tmp_path, shards, model, given, targets, words):
    with pair(tmp_path, model, loss=given) as runs, pytest.warns(FallbackWarning, match=words):
        assert_same_step(runs, X, *targets)
    assert shards[-1] == 1


def test_two_means_are_split_while_they_count_the_same_rows(tmp_path, shards):
    with pair(tmp_path, loss=Built(mixed)) as runs:
        assert_same_step(runs, X, LABELS, TARGET)
        assert shards[-1] == 3
        with pytest.warns(FallbackWarning, match="count different rows"):
            assert_same_step(runs, X, np.array([-1, 0, 0, 1, 2, 0, 1]), TARGET)


def test_without_exactness_each_shard_has_its_own_statistics(tmp_path):
    generate(tmp_path, mlp(BATCH_NORM))
    run = Run(tmp_path, kind=api.ClusterModule, providers=NUMPY, exact=False)
    (x, labels), thirds = batch(rows=9), [Run(tmp_path, providers=NUMPY) for _ in range(3)]
    losses = [r.module(*shard) for r, *shard in zip(thirds, np.split(x, 3), np.split(labels, 3))]
    np.testing.assert_allclose(run.module(x, labels), np.mean(losses), 1e-5)
    for read in (Run.weights, Run.gradients):
        assert_all_close(read(run), {n: sum(read(r)[n] for r in thirds) / 3 for n in read(run)})
