"""The judge passes a right provider, and notices faults that are planted in one."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from ortcore.testing import open_session
from tests.random_graphs import judge
from tests.random_graphs.steps import draw

NUMPY = ["NumPyExecutionProvider"]
SEEDS = range(60)


def test_numpy_is_right():
    verdicts = [judge.judge(seed, NUMPY) for seed in range(300)]
    assert [str(verdict) for verdict in verdicts if verdict.status != "right"] == []


def test_every_rank_is_drawn_with_fixed_and_free_shapes():
    graphs = [draw(seed)[0] for seed in range(200)]
    kinds = {(graph.feeds[0]["x"].ndim, graph.is_free) for graph in graphs}
    assert kinds == set(itertools.product(range(6), (False, True)))


@pytest.mark.parametrize(
    ("spoil", "status", "share"),
    [
        (lambda y, call: y * np.float32(1.001), "wrong", 0.85),
        (lambda y, call: np.roll(y, 1), "wrong", 0.75),  # Some outputs are one number.
        (lambda y, call: np.where(np.isnan(y), 0, y), "wrong", 0.5),
        (lambda y, call: y[None], "wrong", 0.95),
        (lambda y, call: np.nextafter(y, np.float32(0)) if call == 3 else y, "drifts", 0.95),
    ],
    ids=["three digits", "misplaced", "NaN lost", "another shape", "the last bit moves"],
)
def test_a_planted_fault_is_noticed(spoil, status, share, monkeypatch):
    def spoilt_session(model, providers):
        session, calls = open_session(model, providers), itertools.count()

        def run(names, feed):
            call, outputs = next(calls), session.run(names, feed)
            return [np.asarray(spoil(y, call)) if y.dtype == np.float32 else y for y in outputs]

        return SimpleNamespace(run=run)

    monkeypatch.setattr(judge, "open_session", spoilt_session)
    assert sum(judge.judge(seed, NUMPY).status == status for seed in SEEDS) >= share * len(SEEDS)
