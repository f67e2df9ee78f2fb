import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from ortcore_native.kernels import block_weights
from ortcore_native.operators import block_weights as lowering
from tests.plugins.native.quantized import MICROSOFT, Matrix
from tests.plugins.native.support import (
    NATIVE,
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    runnable_cpus,
    session,
)


def as_int8(a, block):
    """What the activations stand for once each block is rounded to 255 levels."""
    blocks = np.pad(a, ((0, 0), (0, -a.shape[1] % block))).reshape(len(a), -1, block)
    peaks = abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks / peaks * np.float32(127))
    return (codes * (peaks.astype(float) / 127)).reshape(len(a), -1)[:, : a.shape[1]]


def assert_product(y, a, weights, bias=0.0):
    bound = 8 * ml_dtypes.finfo(y.dtype).eps * (abs(a) @ abs(weights) + abs(bias))
    assert (abs(y - (a @ weights + bias)) <= bound).all()


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("inner", "columns", "bits", "block", "zeros"),
    [(301, 70, 4, 32, None), (530, 17, 8, 128, "packed"), (37, 129, 2, 16, "float")],
)
def test_a_row_has_the_same_bits_in_any_batch(inner, columns, bits, block, zeros, level):
    matrix, a = Matrix(inner, columns, bits, block, zeros), random(151, inner)
    (y,) = run_every_way(matrix.model(level), {"a": a})
    assert_product(y, as_int8(a, block) if level else a, matrix.weights)
    opened = session(matrix.model(level))
    for rows in (0, 1, 2, 3, 4, 7):
        assert_same_bits(opened.run(None, {"a": a[100 : 100 + rows]}), [y[100 : 100 + rows]])


def test_float_zero_points_are_not_rounded():
    matrix, a = Matrix(32, 16, zeros="float", code=0), np.eye(32, dtype=np.float32)
    zeros = matrix.constants["z"] = random(16, 1, seed=1) * np.float32(1e-3)
    (y,) = run(matrix.model(0), {"a": a})
    np.testing.assert_array_equal(y, (-zeros * matrix.constants["s"]).T.repeat(32, 0))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_overflow_on_no_cpu(bits):
    matrix = Matrix(256, 20, bits, 128, "packed", code=2**bits - 1)
    a = np.float32([[1], [-1]]).repeat(256, 1)
    first, *others = (run(matrix.model(4), {"a": a}, cpu=cpu) for cpu in runnable_cpus())
    assert_product(first[0], a, matrix.weights)
    for other in others:
        assert_product(other[0], a, matrix.weights)


@pytest.mark.parametrize("level", [0, 4])
def test_halves_with_a_bias(level):
    matrix = Matrix(64, 33, zeros="packed", dtype=np.float16)
    a, bias = random(2, 3, 64, dtype=np.float16), random(33, dtype=np.float16)
    node = matrix.node(level=level, extra=["", "bias"])
    (y,) = run(make_model([node], {"a": a}, None, matrix.constants | {"bias": bias}), {"a": a})
    rows = a.reshape(6, 64).astype(np.float32)
    assert y.dtype == np.float16
    assert_product(y.reshape(6, 33), as_int8(rows, 32) if level else rows, matrix.weights, bias)


@pytest.mark.parametrize("level", [0, 4])
def test_nan_and_infinity_spoil_their_own_rows(level):
    matrix, a = Matrix(301, 70), random(6, 301)
    a[0, 5], a[1, 300], a[2, 40], a[3], a[4] = np.nan, np.inf, -np.inf, 0, a[4] * 1e-37
    (y,) = run(matrix.model(level), {"a": a})
    assert not np.isfinite(y[:3]).any()
    assert not y[3].any()
    exact = a[4:] @ matrix.weights
    assert (abs(y[4:] - exact).max(1) < 0.02 * abs(exact).max(1)).all()


def test_nodes_share_an_activation_that_is_quantized(monkeypatch):
    matrix, a, calls, original = Matrix(64, 16), random(3, 64), [], lowering._quantized_rows

    def counted(p, *operands):
        calls.append(p.is_trial)
        return original(p, *operands)

    monkeypatch.setattr(lowering, "_quantized_rows", counted)
    other = matrix.node("v", 4)
    other.input[2] = "negated"
    constants = matrix.constants | {"negated": -matrix.constants["s"]}
    u, v = run(make_model([matrix.node("u", 4), other], {"a": a}, ["u", "v"], constants), {"a": a})
    np.testing.assert_array_equal(u, -v)
    assert calls.count(False) == 1


@pytest.mark.parametrize(
    ("change", "extra", "reason"),
    [({"g": np.zeros(64, np.int32)}, ["g"], "g_idx"), ({"s": random(16, 1)}, [], "size|scales")],
)
def test_what_is_refused(change, extra, reason):
    matrix = Matrix(64, 16)
    inputs = {"a": random(1, 64)}
    model = make_model([matrix.node(extra=extra)], inputs, None, matrix.constants | change)
    with pytest.raises(Exception, match=reason):
        session(model)


def gather(zeros, **attributes):
    inputs = ["table", "i", "s", *["z"] * zeros]
    return make_node("GatherBlockQuantized", inputs, ["rows"], domain=MICROSOFT, **attributes)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (2, "packed"), (8, "packed")])
def test_gathered_rows_are_the_weights_or_zeros(bits, zeros, is_constant):
    matrix = Matrix(96, 70, bits, 32, zeros)
    operands = matrix.constants
    operands["table"] = operands.pop("b").reshape(70, -1)
    feed = {"i": np.array([[0, 69, -70, 33], [-1, 70, -71, 2**63 - 1]])}
    feed |= {} if is_constant else operands
    node = gather(bool(zeros), bits=bits, block_size=32)
    (y,) = run(make_model([node], feed, None, operands if is_constant else None), feed)
    expected = matrix.weights.T[[0, 69, 0, 33, 69]].astype(np.float32)
    np.testing.assert_array_equal(y.reshape(8, 96), np.pad(expected, ((0, 3), (0, 0))))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("shape", "axis", "blocked"),
    [([17, 35, 20], 0, 2), ([17, 35, 20], 1, 1), ([17, 35, 20], 2, 0), ([17, 32], 0, 1)],
)
def test_gathering_four_bit_integers_along_any_axis(dtype, shape, axis, blocked):
    rng = np.random.default_rng(0)
    blocks = [-(-size // 16) if n == blocked else size for n, size in enumerate(shape)]
    table, zeros = (rng.integers(0, 16, size).astype(dtype) for size in (shape, blocks))
    feed = {"i": np.int32([16, -2, 0])}
    node = gather(True, block_size=16, gather_axis=axis, quantize_axis=blocked)
    model = make_model([node], feed, None, {"table": table, "s": random(*blocks), "z": zeros})
    assert_same_bits(run(model, feed), open_session(model, [NUMPY]).run(None, feed))


def test_a_tied_embedding_is_laid_out_once(monkeypatch):
    matrix, made = Matrix(64, 4096), []

    def counted(*arguments):
        made.append(block_weights.in_panels(*arguments))
        return made[-1]

    monkeypatch.setattr(lowering, "in_panels", counted)
    nodes = [
        make_node("Reshape", ["b", "flat"], ["table"]),
        gather(False, bits=4, block_size=32),
        make_node("Identity", ["rows"], ["a"]),
        matrix.node(),
    ]
    feed = {"i": np.array([3, 4095])}
    model = make_model(nodes, feed, None, matrix.constants | {"flat": np.array([4096, 32])})
    (y,) = open_session(model, [NATIVE], strict=True).run(None, feed)
    assert_product(y, matrix.weights.T[feed["i"]], matrix.weights)
    assert len(made) == 2
