import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from scipy import stats

from ortcore.testing import make_model
from tests.plugins.native.support import run_every_way, session

FEED = {"x": np.full((100, 200), 0.3, np.float32)}


def model_of(op, outputs="y", **attributes):
    nodes = [make_node(op, ["x"][: "shape" not in attributes], [y], **attributes) for y in outputs]
    return make_model(nodes, FEED, list(outputs))


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE])
@pytest.mark.parametrize(
    "op, attributes, expected",
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, stats.norm(2, 3)),
        ("RandomUniform", {"low": -1.0, "high": 4.0, "shape": [100, 200]}, stats.uniform(-1, 5)),
    ],
)
def test_distributions(op, attributes, expected, dtype):
    (y,) = run_every_way(model_of(op, seed=1.0, dtype=dtype, **attributes), FEED)
    assert y.shape == (100, 200)
    assert stats.kstest(y.ravel(), expected.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(y.flat[1:], y.flat[:-1])[0, 1]) < 0.03


def test_bernoulli():
    (y,) = session(model_of("Bernoulli", seed=2.0)).run(None, FEED)
    assert set(y.flat) == {0, 1}
    assert y.mean() == pytest.approx(0.3, abs=0.015)


def test_a_rounded_number_stays_below_the_bound():
    model = model_of("RandomUniformLike", seed=3.0, low=1.0, high=2.0, dtype=TensorProto.FLOAT16)
    (y,) = session(model).run(None, FEED)
    assert (y.min(), y.max()) == (1, np.nextafter(np.float16(2), np.float16(0)))


@pytest.mark.parametrize("attributes, distinct", [({"seed": 4.0}, 3), ({}, 12)])
@pytest.mark.unguarded  # The guard would copy the counts of runs.
def test_only_a_seed_repeats_a_series(attributes, distinct):
    model = model_of("RandomNormalLike", "yz", **attributes)
    sessions = [session(model), session(model)]
    drawn = {y.tobytes() for opened in sessions * 3 for y in opened.run(None, FEED)}
    assert len(drawn) == distinct
