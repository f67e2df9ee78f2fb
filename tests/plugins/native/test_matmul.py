import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.support import assert_same_bits, random, run, run_every_way, session

MATMUL = [make_node("MatMul", ["a", "b"], ["y"])]


def free(array):
    return array.dtype, [None] * array.ndim


def assert_product(y, a, b, extra=0.0):
    """Within a few roundings of the terms' magnitudes, which float64 gives."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    bound = 8 * ml_dtypes.finfo(y.dtype).eps * (abs(a) @ abs(b) + abs(extra))
    assert y.shape == np.shape(a @ b)
    assert (abs(y.astype(np.float64) - (a @ b + extra)) <= bound).all()


@pytest.mark.parametrize("held_as", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("inner", "columns"), [(1, 1), (300, 5), (7, 17), (256, 64), (600, 150), (0, 3)]
)
def test_a_row_has_the_same_bits_in_any_batch_and_from_any_operand(inner, columns, held_as):
    a, b = random(151, inner), random(inner, columns).astype(held_as).astype(np.float32)
    model = make_model(MATMUL, {"a": free(a)}, None, {"b": b})
    (y,) = run_every_way(model, {"a": a})
    assert_product(y, a, b)
    opened = session(model)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13):
        assert_same_bits(opened.run(None, {"a": a[100 : 100 + rows]}), [y[100 : 100 + rows]])
    fed = make_model(MATMUL, {"a": free(a), "b": free(b)})
    assert_same_bits(run_every_way(fed, {"a": a, "b": b}), [y])
    is_narrow = any("16 bits" in note for note in opened.explain().partitions[0].notes)
    assert is_narrow == (held_as is not np.float32 or not inner)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 1, 5, 9), (3, 9, 20)), ((9,), (2, 9, 4)), ((2, 5, 9), (9,)), ((9,), (9,))],
)
def test_batches_and_vectors_broadcast(left, right, dtype):
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype)
    assert_product(*run(make_model(MATMUL, {"a": free(a), "b": free(b)}), {"a": a, "b": b}), a, b)


def test_integers_wrap():
    a, b = (np.random.default_rng(n).integers(-(2**62), 2**62, (7, 7)) for n in range(2))
    assert_same_bits(run(make_model(MATMUL, {"a": a}, None, {"b": b}), {"a": a}), [a @ b])


@pytest.mark.parametrize("is_constant", [False, True])
def test_gemm_transposes_scales_and_adds(is_constant):
    a, b, c = random(300, 20), random(70, 300), random(20, 1)
    node = make_node("Gemm", ["a", "b", "c"], ["y"], transA=1, transB=1, alpha=0.5, beta=2.0)
    feed = {"a": a, "c": c} | ({} if is_constant else {"b": b})
    model = make_model(
        [node], {n: free(x) for n, x in feed.items()}, None, {"b": b} if is_constant else {}
    )
    assert_product(*run_every_way(model, feed), 0.5 * a.T, b.T, 2 * c)


def test_an_epilogue_changes_no_bit():
    a, b, bias = random(2, 9, 40), random(40, 40), random(40)
    nodes = [
        *MATMUL,
        make_node("Add", ["y", "bias"], ["biased"]),
        make_node("Mul", ["biased", "biased"], ["squared"]),
        make_node("Sub", ["squared", "a"], ["z"]),
    ]
    opened = session(
        make_model(nodes, {"a": (a.dtype, [None, None, 40])}, ["z"], {"b": b, "bias": bias})
    )
    (y,) = run(make_model(MATMUL, {"a": a}, None, {"b": b}), {"a": a})
    assert_same_bits(opened.run(None, {"a": a}), [(y + bias) * (y + bias) - a])
    assert any("epilogue" in note for note in opened.explain().partitions[0].notes)


def test_merged_heads_and_tiles_are_read_where_they_lie():
    x, table = random(2, 9, 3, 10), random(3, 21, 10)
    nodes = [
        make_node("Transpose", ["x"], ["heads"], perm=[0, 2, 1, 3]),
        make_node("Reshape", ["heads", "shape"], ["a"]),
        make_node("Tile", ["table", "repeats"], ["tiled"]),
        make_node("Transpose", ["tiled"], ["b"], perm=[0, 2, 1]),
        *MATMUL,
    ]
    constants = {"shape": np.array([6, 9, 10]), "repeats": np.array([2, 1, 1])}
    feed = {"x": x, "table": table}
    (y,) = run_every_way(make_model(nodes, feed, ["y"], constants), feed)
    assert_product(y, x.swapaxes(1, 2).reshape(6, 9, 10), np.tile(table, (2, 1, 1)).mT)


@pytest.mark.parametrize("row", [0, -1])
def test_only_the_row_that_is_read_is_computed(row):
    a = random(2, 9, 20)
    nodes = [
        *MATMUL,
        make_node("Add", ["y", "a"], ["sum"]),
        make_node("LayerNormalization", ["sum", "scale"], ["all"]),
        make_node("Gather", ["all", "row"], ["one"], axis=1),
    ]
    constants = {"b": random(20, 20), "scale": random(20), "row": np.array(row)}
    whole, narrow = (
        session(make_model(nodes, {"a": (a.dtype, [None, None, 20])}, outputs, constants))
        for outputs in (["one", "all"], ["one"])
    )
    assert ["only the row" in str(s.explain()) for s in (whole, narrow)] == [False, True]
    assert_same_bits(narrow.run(None, {"a": a}), [whole.run(None, {"a": a})[1][:, row]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("inner", "columns"), [(259, 1043), (9, 70)])
def test_a_fed_matrix_gives_the_same_bits_transposed_and_for_few_rows(inner, columns, dtype):
    a, b = random(3, 40, inner, dtype=dtype), random(inner, columns, dtype=dtype)
    plain = session(make_model(MATMUL, {"a": free(a), "b": free(b)}))
    (y,) = plain.run(None, {"a": a, "b": b})
    assert_product(y, a, b)
    turned = make_model(
        [make_node("Transpose", ["t"], ["b"]), *MATMUL], {"a": free(a), "t": free(b)}
    )
    assert_same_bits(run(turned, {"a": a, "t": b.T}), [y])
    assert_same_bits(run(turned, {"a": a[:1], "t": b.T}), [y[:1]])
    assert_same_bits(plain.run(None, {"a": a[:1], "b": b}), [y[:1]])
