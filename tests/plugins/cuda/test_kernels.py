"""Our own kernels against float64 NumPy, on odd sizes and several block sizes."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from ortcore_cuda.operators import attention, normalization, reductions
from ortcore_cuda.planning import trace
from tests.plugins.cuda.support import (
    BF16,
    F16,
    F32,
    F64,
    assert_launched,
    assert_near,
    gelu,
    layer_norm,
    random,
    run,
    session_for,
    softmax,
    wide,
)

pytestmark = pytest.mark.usefixtures("gpu")
every_float = pytest.mark.parametrize("dtype", [F32, F16, BF16, F64], ids=str)
MICROSOFT = "com.microsoft"


@pytest.fixture(params=[32, 96, 1024])
def block_size(request, monkeypatch):
    for module in (normalization, reductions):
        monkeypatch.setattr(module, "threads_for_row", lambda items: request.param)
    monkeypatch.setattr(trace, "BLOCK_THREADS", min(request.param, 256))
    # So few that each thread loops.
    monkeypatch.setattr("ortcore_cuda.planning.launches._MAX_BLOCKS", 3)


@every_float
@pytest.mark.usefixtures("block_size")
def test_softmax(dtype):
    for shape, axis in [((3, 1), 1), ((2, 33), 1), ((2, 1001), -1), ((2, 37, 3), 1)]:
        x = (random(*shape) * 4 + 50).astype(dtype)
        nodes = [make_node(op, ["x"], [op], axis=axis) for op in ("Softmax", "LogSoftmax")]
        y, log_y = run(nodes, {"x": x}, ["Softmax", "LogSoftmax"])
        assert_near(y, softmax(*wide(x), axis), dtype)
        assert_near(log_y, np.log(softmax(*wide(x), axis)), dtype)


def test_softmax_of_hidden_and_undefined_values():
    x = np.array([[0, -np.inf, 0], [-np.inf] * 3, [1, np.nan, 2]], F32)
    (y,) = run([make_node("Softmax", ["x"], ["y"])], {"x": x})
    np.testing.assert_array_equal(y, [[0.5, 0, 0.5], [np.nan] * 3, [np.nan] * 3])


@every_float
@pytest.mark.usefixtures("block_size")
def test_skip_layer_normalization(gpu, dtype):
    for width in (1, 6, 768, 1001):
        shapes = {"x": (2, 2, width), "skip": (2, width), **dict.fromkeys("gbc", (width,))}
        feed = {
            k: random(*shape, dtype=dtype, seed=at) for at, (k, shape) in enumerate(shapes.items())
        }
        if dtype == F64:
            feed["x"] = feed["x"] + 1000  # A one-pass variance would lose six digits.
        outputs = ["y", "", "", "sum"]
        node = make_node(
            "SkipLayerNormalization", [*feed], outputs, domain=MICROSOFT, epsilon=2**-10
        )
        y, total = run([node], feed)
        x, skip, gamma, beta, bias = wide(*feed.values())
        assert_near(total, x + skip + bias, dtype)
        assert_near(y, layer_norm(*wide(total), gamma, beta, 2**-10), dtype, 1e-12 * (dtype == F64))
        assert_launched(gpu, {"layer_norm": 1})


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_an_addition_joins_the_normalisation_after_it(gpu, dtype):
    feed = {"x": random(3, 40, dtype=dtype), "z": random(3, 40, dtype=dtype, seed=1)}
    constants = {"g": random(40, dtype=dtype), "b": random(40, dtype=dtype, seed=2)}
    nodes = [
        make_node("Add", ["x", "z"], ["sum"]),
        make_node("LayerNormalization", ["sum", "g", "b"], ["y", "mean", "inverse"]),
    ]
    y, total, mean, inverse = run(nodes, feed, ["y", "sum", "mean", "inverse"], constants)
    np.testing.assert_array_equal(total, feed["x"] + feed["z"])
    (exact,) = wide(total)
    assert_near(y, layer_norm(exact, *wide(*constants.values())), dtype)
    assert_near(mean, exact.mean(-1, keepdims=True))
    assert_near(inverse, (exact.var(-1, keepdims=True) + 1e-5) ** -0.5)
    assert_launched(gpu, {"layer_norm": 1})


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("by_reciprocal", [False, True])
def test_a_spelled_out_normalisation_is_one_kernel(gpu, axis, by_reciprocal):
    x, gamma, beta = random(3, 40), random(40, seed=1), random(40, seed=2)
    quotient = [make_node("Div", ["centred", "root"], ["unit"])]
    product = [
        make_node("Reciprocal", ["root"], ["inverse"]),
        make_node("Mul", ["inverse", "centred"], ["unit"]),
    ]
    nodes = [
        make_node("ReduceMean", ["x", "axes"], ["mean"]),
        make_node("Sub", ["x", "mean"], ["centred"]),
        make_node("Mul", ["centred", "centred"], ["squares"]),
        make_node("ReduceMean", ["squares", "axes"], ["variance"]),
        make_node("Add", ["epsilon", "variance"], ["padded"]),
        make_node("Sqrt", ["padded"], ["root"]),
        *(product if by_reciprocal else quotient),
        make_node("Mul", ["g", "unit"], ["scaled"]),
        make_node("Add", ["scaled", "b"], ["y"]),
    ]
    constants = {"axes": [axis], "epsilon": np.float32(0.25), "g": gamma, "b": beta}
    (y,) = run(nodes, {"x": x}, None, constants)
    assert_near(y, layer_norm(*wide(x, gamma, beta), 0.25))
    assert_launched(gpu, {"layer_norm": 1})


@pytest.mark.usefixtures("block_size")
def test_rms_normalization():
    x, skip, gamma = random(3, 77), random(3, 77, seed=1), random(77)
    nodes = [
        make_node("RMSNormalization", ["x", "g"], ["y"], epsilon=0.25),
        make_node(
            "SkipSimplifiedLayerNormalization",
            ["x", "s", "g"],
            ["z"],
            domain=MICROSOFT,
            epsilon=0.25,
        ),
    ]
    outputs = run(nodes, {"x": x, "s": skip, "g": gamma}, ["y", "z"])
    for output, given in zip(outputs, wide(x, x + skip)):
        assert_near(output, given / np.sqrt((given**2).mean(-1, keepdims=True) + 0.25) * gamma)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize(("op_type", "form"), [("BiasGelu", "none"), ("FastGelu", "tanh")])
@pytest.mark.usefixtures("block_size")
def test_bias_with_gelu(gpu, dtype, op_type, form):
    for width in (1, 1001, 768):
        x, bias = (random(3, width) * 3).astype(dtype), random(width, dtype=dtype)
        (y,) = run([make_node(op_type, ["x", "b"], ["y"], domain=MICROSOFT)], {"x": x, "b": bias})
        assert_near(y, gelu(sum(wide(x, bias)), form), dtype)
        assert_launched(gpu, {"bias_gelu": 1})


_REDUCTIONS = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min}


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 1001), [1]), ((67, 5), [0]), ((3, 5, 7, 11), [1, 3]), ((9, 3), [1]), ((20011,), [0])],
)
@pytest.mark.usefixtures("block_size")
def test_reductions(dtype, shape, axes):
    x = (random(*shape) + 1).astype(dtype)
    nodes = [make_node(op, ["x", "axes"], [op], keepdims=0) for op in _REDUCTIONS]
    outputs = run(nodes, {"x": x}, [*_REDUCTIONS], {"axes": np.array(axes)})
    for output, exact in zip(outputs, _REDUCTIONS.values()):
        assert_near(output, exact(*wide(x), tuple(axes)), dtype)


def test_reductions_keep_nan_and_every_bit_of_an_integer():
    x, n = random(2, 70), np.full((2, 70), 2**55 + 1) * np.array([[1], [-1]])
    x[0, 41] = np.nan
    nodes = [
        make_node("ReduceMax", ["x", "axes"], ["peak"], keepdims=0),
        make_node("ReduceSum", ["n", "axes"], ["total"], keepdims=0),
        make_node("ReduceMax", ["n", "axes"], ["largest"], keepdims=0),
    ]
    outputs = run(nodes, {"x": x, "n": n}, ["peak", "total", "largest"], {"axes": np.array([1])})
    for output, exact in zip(outputs, (x.max(1), n.sum(1), n.max(1))):
        np.testing.assert_array_equal(output, exact)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.usefixtures("block_size")
def test_a_chain_is_one_launch_and_rounds_as_its_operators_do(gpu, dtype):
    nodes = [
        make_node("Mul", ["x", "row"], ["a"]),
        make_node("Add", ["a", "column"], ["b"]),
        make_node("Greater", ["b", "x"], ["c"]),
        make_node("Div", ["b", "three"], ["d"]),
        make_node("Where", ["c", "d", "a"], ["y"]),
    ]
    for width in (1, 7, 1004):
        x, row, column = (random(*s, dtype=dtype) for s in ((5, width), (width,), (5, 1)))
        three = np.array(3, dtype)
        (y,) = run(nodes, {"x": x, "row": row, "column": column}, None, {"three": three})
        b = x * row + column
        np.testing.assert_array_equal(*wide(y, np.where(b > x, b / three, x * row)))
        assert_launched(gpu, {"elementwise": 1})


def test_a_long_chain_is_cut_and_a_wide_one_too():
    feed = {f"x{i}": random(9, seed=i) for i in range(12)}
    nodes, expected = [make_node("Sum", [*feed], ["v0"])], sum(feed.values())
    for i in range(70):
        nodes.append(make_node("Sub", [f"x{i % 2}", f"v{i}"], [f"v{i + 1}"]))
        expected = feed[f"x{i % 2}"] - expected
    np.testing.assert_array_equal(run(nodes, feed)[0], expected)


def test_denormal_numbers_and_the_edges_of_integers_survive():
    tiny, least = np.array([1e-40, -3e-45], F32), np.array([-(2**63), 2**63 - 1, -7])
    nodes = [
        make_node("Add", ["tiny", "tiny"], ["twice"]),
        make_node("Div", ["n", "d"], ["quotient"]),
        make_node("Mod", ["n", "d"], ["rest"]),
        make_node("Cast", ["tiny"], ["is_set"], to=TensorProto.BOOL),
    ]
    feed = {"tiny": tiny, "n": least, "d": np.array([-1, 2, 2])}
    twice, quotient, rest, is_set = run(nodes, feed, ["twice", "quotient", "rest", "is_set"])
    np.testing.assert_array_equal(twice, tiny + tiny)
    assert (quotient.tolist(), rest.tolist()) == ([-(2**63), 2**62 - 1, -3], [0, 1, 1])
    assert is_set.all()


@pytest.mark.usefixtures("block_size")
def test_gathers():
    random_indices = np.random.default_rng(0).integers
    for dtype, inner in ((F32, 12), (F16, 7), (np.dtype(np.int64), 1), (np.dtype(bool), 16)):
        x = (
            (random(3, 11, inner) > 0).astype(dtype)
            if dtype.kind == "b"
            else random(3, 11, inner, dtype=dtype)
        )
        picks, pairs = random_indices(-11, 11, (2, 5), np.int32), random_indices(-3, 3, (4, 2))
        each = random_indices(-11, 11, (3, 40, inner))
        nodes = [
            make_node("Gather", ["x", "picks"], ["a"], axis=1),
            make_node("GatherND", ["x", "pairs"], ["b"]),
            make_node("GatherElements", ["x", "each"], ["c"], axis=1),
        ]
        outputs = run(nodes, {"x": x, "picks": picks, "pairs": pairs, "each": each}, [*"abc"])
        for output, exact in zip(
            outputs, (x[:, picks], x[*pairs.T], np.take_along_axis(x, each, 1))
        ):
            np.testing.assert_array_equal(output, exact, strict=True)


def _attention_nodes(guard):
    weights = "safe" if guard else "weights"
    return [
        make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "kt"], ["raw"]),
        make_node("Div", ["raw", "eight"], ["scaled"]),
        make_node("Add", ["mask", "scaled"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("IsNaN", ["weights"], ["bad"]),
        make_node("Where", ["bad", "zero", "weights"], ["safe"]),
        make_node("MatMul", [weights, "v"], ["y"]),
    ]


def _attention_feed(dtype, queries, keys, size, value_size):
    shapes = {"q": (queries, size), "k": (keys, size), "v": (keys, value_size)}
    feed = {
        name: random(2, 2, *shape, dtype=dtype, seed=ord(name)) for name, shape in shapes.items()
    }
    return {**feed, "mask": random(2, 1, queries, keys, dtype=dtype)}


@pytest.mark.parametrize(
    ("dtype", "warps"), [(F32, 1), (F32, 3), (F32, 4), (F16, 4), (BF16, 4)], ids=str
)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (19, 70, 33, 50), (5, 33, 128, 128)], ids=str)
def test_attention(gpu, monkeypatch, dtype, warps, sizes):
    monkeypatch.setattr(attention, "WARPS", warps)
    feed = _attention_feed(dtype, *sizes)
    # Whole tiles of keys are hidden before the first that counts.
    feed["mask"][0, 0, 0, :-1] = -np.inf
    constants = {"eight": np.array(8, dtype), "zero": np.array(0, dtype)}
    (y,) = run(_attention_nodes(guard=False), feed, None, constants)
    q, k, v, mask = wide(*feed.values())
    assert_near(y, softmax(q @ k.swapaxes(2, 3) / 8 + mask) @ v, dtype)
    kernel = "attention_mma" if dtype != F32 and sizes[2] == 128 else "attention"
    assert gpu is None or gpu.counts()[kernel] == 1


@pytest.mark.parametrize("size", [8, 260], ids=["one kernel", "too wide for it"])
@pytest.mark.parametrize("guard", [False, True])
def test_attention_to_nothing_is_nan_unless_guarded(guard, size):
    feed = _attention_feed(F32, 3, 5, size, size)
    feed["mask"][1, 0, 2] = -np.inf
    (y,) = run(_attention_nodes(guard), feed, None, {"eight": np.float32(8), "zero": np.float32(0)})
    q, k, v, mask = wide(*feed.values())
    with np.errstate(invalid="ignore"):
        weights = softmax(q @ k.swapaxes(2, 3) / 8 + mask)
    assert_near(y, (np.nan_to_num(weights) if guard else weights) @ v)


@pytest.mark.parametrize(
    "mask", [np.array([5, 2], np.int32), np.tri(2, 5, 2, np.int32)], ids=["lengths", "flags"]
)
def test_onnx_runtimes_attention_operator(mask):
    x, weights, bias = random(2, 5, 6), random(6, 24) / 2, random(24)
    node = make_node("Attention", ["x", "w", "b", "mask"], ["y"], domain=MICROSOFT, num_heads=2)
    (y,) = session_for([node], feed := {"x": x, "mask": mask}, None, {"w": weights, "b": bias}).run(
        None, feed
    )
    q, k, v = (wide(x)[0] @ weights + bias).reshape(2, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    visible = mask if mask.ndim == 2 else np.arange(5) < mask[:, None]
    scores = q @ k.swapaxes(2, 3) / 2 - 10000 * (visible == 0)[:, None, None]
    assert_near(y, (softmax(scores) @ v).swapaxes(1, 2).reshape(2, 5, 8))
