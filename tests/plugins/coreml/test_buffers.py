"""Core ML writes to no input but needs it writable, and releases it late, without the GIL."""

import gc
import weakref

import numpy as np
import pytest

from ortcore.testing import assert_close
from tests.plugins.coreml.support import WEIGHTS, layer, one_node, random, run, session


@pytest.fixture
def fed(stand_in, monkeypatch):
    """A weak reference to each array that Core ML is given."""
    seen, predict = [], stand_in.predict

    def spy(self, feed, state):
        seen.extend(map(weakref.ref, feed.values()))
        return predict(self, feed, state)

    monkeypatch.setattr(stand_in, "predict", spy)
    return seen


def test_an_input_may_be_read_only(mac):
    x = random(2, 4)
    x.flags.writeable = False
    assert_close(run(layer(), {"x": x}), np.tanh(x @ WEIGHTS))


def test_a_buffer_serves_every_call_of_its_shape(fed):
    opened = session(one_node("Neg", {"x": (np.int64, [2])}))
    answers = [opened.run(None, {"x": np.array([n, 1])})[0] for n in range(3)]
    assert [answer.tolist() for answer in answers] == [[0, -1], [-1, -1], [-2, -1]]
    assert fed[0]() is fed[1]() is fed[2]() is not None


def test_a_buffer_outlives_its_session_until_core_ml_releases_it(stand_in, fed):
    opened = session(layer())
    opened.run(None, {"x": random(2, 4)})
    opened._engine.close()
    del opened
    gc.collect()
    stand_in.release_inputs()
    assert fed[0]() is not None
    run(layer(), {"x": random(2, 4)})
    assert fed[0]() is None


def test_buffers_of_past_shapes_do_not_pile_up(fed):
    opened = session(layer())
    for rows in range(1, 9):
        opened.run(None, {"x": random(rows, 4)})
    assert [buffer() is not None for buffer in fed] == [False] * 6 + [True] * 2
