import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ortcore import InvalidArgument
from tests.core.api.support import parse
from tests.plugins.native.single_nodes import assert_as_numpy, int64, single
from tests.plugins.native.support import assert_same_bits, random, run, run_every_way, session

SPECIAL = np.array([*itertools.product([np.nan, np.inf, -np.inf, 0, 2], repeat=3)], np.float32)
REDUCTIONS = "Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"


@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 3), 1), ((37, 1100), 1), ((3, 70_001), 1), ((3, 1100, 530), 1)]
)
def test_a_sum_has_the_same_bits_in_any_batch_and_at_any_declared_size(shape, axis):
    x, axes = random(*shape), {"axes": int64(axis)}
    model = single("ReduceSum", {"x": x}, axes)
    (y,) = run_every_way(model, {"x": x})
    bound = 2e-7 * abs(x).sum(axis, keepdims=True)
    assert (abs(y - x.sum(axis, np.float64, keepdims=True)) <= bound).all()
    assert_same_bits(run(model, {"x": x[2:3]}), [y[2:3]])
    assert_same_bits(run(single("ReduceSum", {"x": x}, axes, fixed=x.ndim), {"x": x}), [y])


@pytest.mark.parametrize("shape", [(4_000_000,), (2_000_000, 2)])
def test_a_long_sum_stays_accurate(shape):
    x = np.full(shape, 0.1, np.float32)
    (y,) = run(single("ReduceMean", {"x": x}, {"axes": int64(0)}), {"x": x})
    assert_allclose(y, np.float32(0.1), rtol=1e-6)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_special_values_and_empty_sets(name):
    for x, axis in ((SPECIAL, 1), (SPECIAL.T.copy(), 0)):
        model = single(f"Reduce{name}", {"x": x}, {"axes": int64(axis)})
        assert_as_numpy(model, {"x": x}, {"x": x[:0]}, {"x": x[:, :0]}, tolerance=1e-6)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_any_axes_may_be_constant_or_fed(keepdims):
    x = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    feeds = [{"x": x, "axes": int64(*axes)} for axes in [(0, 1), (0, -2), (3, 1), (2, -1), (1, 2)]]
    assert_as_numpy(single("ReduceSum", feeds[0], fixed=1, keepdims=keepdims), *feeds)
    for feed in feeds:
        model = single("ReduceSum", {"x": x}, {"axes": feed["axes"]}, keepdims=keepdims)
        assert_as_numpy(model, {"x": x})


def test_a_fed_axis_out_of_range_names_the_node():
    feed = {"x": random(2, 3), "axes": int64(2)}
    with pytest.raises(InvalidArgument, match="tested"):
        run(single("ReduceSum", feed, fixed=1), feed)


def test_an_integer_mean_truncates_and_never_overflows():
    top = 2**63 - 1
    x = np.array([[top, top, top - 3], [-7, 0, 0], [7, -3, 0], [-7, 3, 0], [-top, top, 5]])
    (y,) = run(single("ReduceMean", {"x": x}, {"axes": int64(1)}, keepdims=0), {"x": x})
    assert y.tolist() == [top - 1, -2, 1, -1, 1]


def test_a_masked_sum_reads_its_formula_with_any_broadcast():
    model = parse("""g (float[b, s, h] x, float[c, t, k] mask) => (float[d, w] y)
        <int64[1] axes = {1}> { kept = Mul(x, mask) y = ReduceSum<keepdims = 0>(kept, axes) }""")
    shapes = [(2, 5, 1), (1, 5, 19), (2, 1, 19), (2, 5, 19)]
    feeds = [{"x": random(2, 5, 19), "mask": random(*shape, seed=1)} for shape in shapes]
    empty = {"x": random(2, 0, 19), "mask": random(2, 0, 1)}
    assert_as_numpy(model, *feeds, empty, tolerance=1e-6)


@pytest.mark.parametrize(("op_type", "is_last"), [("ArgMax", 0), ("ArgMin", 1)])
@pytest.mark.parametrize(("axis", "fixed"), [(1, 0), (1, 1), (0, 0)])
def test_the_position_of_an_extreme_among_ties_and_nans(op_type, is_last, axis, fixed):
    for length in (3, 16) if fixed else (1, 15, 17, 33, 100):
        x = np.rint(random(41, length))
        x[random(41, length, seed=1) > 2.3] = np.nan
        feed = {"x": x if axis else x.T.copy()}
        model = single(op_type, feed, axis=axis, select_last_index=is_last, fixed=fixed)
        assert_as_numpy(model, feed)


def test_an_empty_axis_has_no_extreme():
    feed = {"x": random(2, 0)}
    with pytest.raises(InvalidArgument, match="tested"):
        run(single("ArgMax", feed, axis=1), feed)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_running_sums_along_a_fed_axis(exclusive, reverse):
    feeds = [{"x": random(3, 37, 20), "axis": np.array(axis)} for axis in (0, 1, -1)]
    assert_as_numpy(single("CumSum", feeds[0], exclusive=exclusive, reverse=reverse), *feeds)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint64])
def test_top_k_keeps_ties_in_order(dtype, largest):
    x = np.rint(random(5, 150) * 4)
    if dtype == np.float32:
        x[:, ::7] = np.nan
    x = x.astype(dtype) if dtype == np.float32 else x.astype(np.int64).view(dtype)
    feeds = [{"x": x, "k": int64(k)} for k in (0, 1, 7, 140, 150)]
    model = single("TopK", feeds[0], outputs=2, fixed=1, largest=largest)
    assert_as_numpy(model, *feeds)
    with pytest.raises(InvalidArgument, match="tested"):
        run(model, {"x": x, "k": int64(151)})


def log_softmax(x, axis):
    shifted = x.astype(np.float64) - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_softmax_row_has_the_same_bits_in_any_batch_and_from_either_kernel(op_type):
    for rows, columns in ((700, 3), (70, 37), (5, 2100)):
        x = random(rows, columns) * 3
        model = single(op_type, {"x": x}, fixed=1)
        (y,) = run_every_way(model, {"x": x}) if columns > 3 else run(model, {"x": x})
        wanted = log_softmax(x, 1)
        assert_allclose(y, np.exp(wanted) if op_type == "Softmax" else wanted, rtol=3e-6)
        free = session(single(op_type, {"x": x}))
        assert_same_bits(free.run(None, {"x": x}), [y])
        assert_same_bits(free.run(None, {"x": x[3:4]}), [y[3:4]])
        assert free.run(None, {"x": x[:, :0]})[0].shape == (rows, 0)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("axis", "fixed"), [(1, 0), (1, 1), (0, 0)])
def test_softmax_of_special_values(op_type, axis, fixed):
    feed = {"x": SPECIAL if axis else SPECIAL.T.copy()}
    assert_as_numpy(single(op_type, feed, axis=axis, fixed=fixed), feed, tolerance=1e-6)


def test_a_likely_class_keeps_the_digits_of_its_logarithm():
    feed = {"x": np.array([[0, -30]], np.float32)}
    (y,) = run(single("LogSoftmax", feed), feed)
    assert_allclose(y, [[-np.exp(-30), -30]], rtol=1e-6)


def test_a_float16_softmax_does_not_overflow_its_sum():
    feed = {"x": np.zeros((1, 2**17), np.float16)}
    assert_array_equal(run(single("Softmax", feed), feed)[0], np.float16(2**-17))
