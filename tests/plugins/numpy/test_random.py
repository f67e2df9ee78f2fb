"""Random operators, by their distributions. Bounds are at least five standard errors wide."""

import ml_dtypes
import numpy as np
import pytest

from tests.plugins.numpy.one_node import number_of, run, session_of

COUNT = 40_000
ZEROS = np.zeros(COUNT, np.float32)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_uniform_stays_below_its_upper_bound(dtype):
    y = run("RandomUniformLike", ZEROS, low=-1.0, high=3.0, dtype=number_of(dtype), seed=1.0)
    assert y.dtype == dtype
    assert y.min() >= -1 and y.max() < 3
    assert y.astype(float).mean() == pytest.approx(1, abs=0.04)


def test_normal():
    y = run("RandomNormal", shape=[COUNT], mean=5.0, scale=2.0, seed=1.0)
    assert y.dtype == np.float32
    assert (y.mean(), y.std()) == pytest.approx((5, 2), abs=0.05)


def test_like_takes_the_shape_and_type_of_a_scalar():
    for op_type in ("RandomNormalLike", "RandomUniformLike", "Bernoulli"):
        y = run(op_type, np.float16(0.5))
        assert (y.shape, y.dtype) == ((), np.float16)


def test_bernoulli():
    y = run("Bernoulli", ZEROS[:, None] + np.float32([0, 0.2, 1]), dtype=number_of(bool), seed=1.0)
    assert not y[:, 0].any() and y[:, 2].all()
    assert y[:, 1].mean() == pytest.approx(0.2, abs=0.01)


def test_multinomial_takes_unnormalised_logarithms():
    logits = np.float32([[-np.inf, 0, np.log(3)], [0, 0, -np.inf]]) + 500
    y = run("Multinomial", logits, sample_size=COUNT, seed=1.0)
    shares = np.array([np.bincount(row, minlength=3) for row in y]) / COUNT
    assert y.dtype == np.int32 and shares[0, 0] == shares[1, 2] == 0
    assert shares == pytest.approx(np.array([[0, 0.25, 0.75], [0.5, 0.5, 0]]), abs=0.015)


def test_dropout_in_training_scales_what_it_keeps():
    y, mask = run("Dropout", ZEROS + 1, np.float32(0.75), True, seed=1, outputs=2)
    assert (y == 4 * mask).all()
    assert mask.mean() == pytest.approx(0.25, abs=0.015)


@pytest.mark.parametrize(("opset", "mask_type"), [(7, np.float32), (10, bool), (13, bool)])
def test_dropout_in_inference_keeps_everything(opset, mask_type):
    y, mask = run("Dropout", np.float32([1, 2]), opset=opset, outputs=2)
    assert (y.tolist(), mask.tolist(), mask.dtype) == ([1, 2], [1, 1], mask_type)


def two_runs(**attributes):
    session, feed = session_of("RandomUniform", shape=[8], **attributes)
    return [session.run(None, feed)[0].tolist() for _ in range(2)]


def test_a_seed_fixes_the_series_and_each_run_advances_it():
    first, second = two_runs(seed=0.5)
    assert first != second
    assert two_runs(seed=0.5) == [first, second] != two_runs(seed=0.25)


def test_without_a_seed_sessions_differ():
    assert two_runs() != two_runs()
