"""The operators of language models, against the NumPy provider, in float64 where it takes that."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node, np_dtype_to_tensor_dtype

from ortcore.errors import InvalidArgument
from ortcore.testing import make_model, run_model
from ortcore_cuda import card
from tests.plugins.cuda.support import (
    BF16,
    F16,
    F32,
    NUMPY,
    assert_launched,
    assert_near,
    random,
    run,
    softmax,
    wide,
)

pytestmark = pytest.mark.usefixtures("gpu")

MICROSOFT = "com.microsoft"


def check(op_type, inputs, dtype=F32, outputs=1, constant=(), tolerance=None, **attributes):
    """The inputs that are float32 arrays are rounded to `dtype`, and judged in a wider type."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    results = [f"y{at}" for at in range(outputs)]
    nodes = [make_node(op_type, names, results, name="culprit", **attributes)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    given = {name: x.astype(dtype) if x.dtype == F32 else x for name, x in given.items()}
    judge = F32 if attributes.get("domain") else np.float64
    exact = {name: x.astype(judge) if x.dtype == dtype else x for name, x in given.items()}
    constants = {names[at]: given.pop(names[at]) for at in constant if names[at]}
    actual = run(nodes, given, results, constants, opset=25)
    expected = run_model(make_model(nodes, exact, results, opset=25), exact, [NUMPY])
    for y, want in zip(actual, expected, strict=True):
        assert_near(y, *wide(want), dtype, tolerance or (5e-6 if dtype == F32 else None))


def group_query(
    dtype, batch, length, past, *, heads=(4, 2, 16), ends=None, room=None, extra=(), **attributes
):
    count, kv_count, size = heads
    packed = random(batch, length, (count + 2 * kv_count) * size)
    qkv = [packed, None, None]
    if attributes.pop("apart", False):
        qkv = np.split(packed, [count * size, (count + kv_count) * size], 2)
    caches = random(2, batch, kv_count, past if room is None else room, size)
    ends = np.int32(ends or [past + length] * batch)
    for row, end in enumerate(ends):
        caches[:, row, :, max(end - length, 0) :] = np.nan  # Nothing may read the unused positions.
    angles = random(400, attributes.pop("pairs", size // 2))
    tables = [f(angles) if attributes.get("do_rotary") else None for f in (np.cos, np.sin)]
    inputs = [*qkv, *caches, ends - 1, np.int32(past + length), *tables, *extra]
    settings = {"domain": MICROSOFT, "num_heads": count, "kv_num_heads": kv_count}
    check("GroupQueryAttention", inputs, dtype, 3, **settings, **attributes)


FORMS = {
    "a prompt": (1, 37, 0, {"do_rotary": 1}),
    "padded prompts": (2, 5, 0, {"ends": [5, 2], "do_rotary": 1, "rotary_interleaved": 1}),
    "a chunk": (1, 18, 70, {"do_rotary": 1, "pairs": 3, "apart": True, "scale": 0.3}),
    "a token": (1, 1, 9, {"do_rotary": 1}),
    "tokens in padded batches": (3, 1, 9, {"ends": [10, 1, 4], "do_rotary": 1}),
    "a roomy cache": (2, 1, 6, {"ends": [7, 3], "room": 12}),
    "a window": (1, 70, 0, {"local_window_size": 3}),
    "a long window": (1, 1, 300, {"local_window_size": 140}),
    "no causal mask": (2, 4, 0, {"ends": [4, 3], "causal": 0}),
    "a sink": (2, 1, 200, {"ends": [201, 2], "extra": [None, None, 3 * random(4)]}),
    "a smooth softmax": (1, 3, 2, {"smooth_softmax": 1}),
    "positions": (2, 1, 4, {"do_rotary": 1, "extra": [np.array([[7], [2]])]}),
    "a prompt's positions": (1, 3, 0, {"do_rotary": 1, "extra": [np.array([[7, 1, 1]])]}),
    "a cap and a bias": (1, 2, 5, {"softcap": 2.0, "extra": [None, random(1, 4, 2, 9)]}),
}


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_group_query_attention(form, dtype):
    *sizes, settings = FORMS[form]
    group_query(dtype, *sizes, **settings)


def test_queries_and_keys_may_be_normalized():
    group_query(F32, 1, 3, 2, do_rotary=1, extra=[*[None] * 5, *random(2, 16)])


@pytest.mark.parametrize(
    ("dtype", "size", "kernel"),
    [
        *((BF16, 24, "attention_mma"), (F16, 256, "attention_mma"), (F16, 6, "attention")),
        (F32, 256, "attention"),
    ],
    ids=str,
)
def test_a_long_context_is_split_over_blocks(gpu, dtype, size, kernel):
    group_query(dtype, 1, 1, 260, heads=(2, 1, size), do_rotary=1)
    assert_launched(gpu, {"elementwise": 2, "append_heads": 1, kernel: 1, "merge_parts": 1})


def test_a_head_too_large_for_the_kernels_is_multiplied_step_by_step():
    settings = {"local_window_size": 3, "softcap": 5.0, "room": 8}
    group_query(F32, 2, 2, 4, heads=(2, 1, 264), ends=[6, 3], **settings)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [(F16, "attention_mma"), (BF16, "attention")], ids=str
)
def test_turing_has_tensor_cores_for_float16_alone(machine, dtype, kernel):
    machine.capability = 75
    group_query(dtype, 1, 70, 0)
    assert machine.counts()[kernel] == 1 and card.open_card(0).capability == 75


@pytest.mark.parametrize(
    "settings",
    [{"ends": [9]}, {"ends": [0]}, {"do_rotary": 1, "extra": [np.array([[400]])]}],
    ids=["beyond the cache", "before it", "beyond the angles"],
)
def test_a_bad_length_or_position_names_the_node(settings):
    with pytest.raises(InvalidArgument, match="culprit"):
        group_query(F32, 1, 1, 4, **settings)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("guard", [False, True])
def test_tensor_cores_keep_nan_and_do_not_overflow(gpu, dtype, guard):
    q, k, v = (random(1, 1, 70, 8, dtype=dtype, seed=seed) for seed in range(3))
    mask = np.zeros((70, 70), dtype)
    mask[1], q[0, 0, 2], mask[3, 69], v[..., 5, 1] = -np.inf, np.nan, np.inf, np.nan
    q[0, 0, 4], v[..., 0] = 0, ml_dtypes.finfo(dtype).max / 2
    nodes = [
        make_node("MatMul", "qk", "s"),
        make_node("Add", "sm", "t"),
        make_node("Softmax", "t", "w"),
        *([make_node("IsNaN", "w", "n"), make_node("Where", "nzw", "g")] if guard else []),
        make_node("MatMul", "gv" if guard else "wv", "y"),
    ]
    feed = {"q": q, "k": k.swapaxes(2, 3), "v": v, "m": mask}
    (y,) = run(nodes, feed, None, {"z": np.zeros((), dtype)})
    with np.errstate(invalid="ignore"):
        weights = softmax(np.matmul(*wide(q, feed["k"])) + wide(mask)[0])
    exact = (np.nan_to_num(weights) if guard else weights) @ wide(v)[0]
    assert_near(y[..., :1], exact[..., :1], dtype)
    assert_near(y[..., 1:], exact[..., 1:], dtype)
    assert gpu is None or gpu.counts()["attention_mma"] == 1


def test_attention_with_a_float32_softmax_is_fused(gpu):
    q, k, v = random(3, 1, 2, 8, 8, dtype=F16)
    nodes = [
        make_node("MatMul", "qk", "s"),
        make_node("Cast", "s", "t", to=np_dtype_to_tensor_dtype(F32)),
        make_node("Softmax", "t", "w"),
        make_node("Cast", "w", "n", to=np_dtype_to_tensor_dtype(F16)),
        make_node("MatMul", "nv", "y"),
    ]
    (y,) = run(nodes, {"q": q, "k": k, "v": v})
    assert_near(y, softmax(np.matmul(*wide(q, k))) @ wide(v)[0], F16)
    assert gpu is None or gpu.counts()["attention_mma"] == 1


Q, K, V = (random(2, 3, 16, seed=seed) for seed in range(3))
PAST = [*random(2, 2, 2, 4, 8)]
MULTI_HEAD = {
    "a bias and lengths": ([Q, K, V, random(48), np.int32([3, 1])], {}),
    "ends and starts": ([Q, K, V, None, np.int32([3, 2, 1, 0])], {}),
    "a past": ([Q, K, V, None, None, None, *PAST], {"unidirectional": 1}),
    "both masks": ([Q, K, V, None, np.tri(2, 3, dtype=np.int32), random(1, 2, 3, 3)], {}),
    "a mask of scores": ([Q, K, V, None, np.tile(np.tri(3, dtype=np.int32), (2, 1, 1))], {}),
    "split keys": ([Q, *PAST, random(48)], {"scale": 0.1}),
    "packed keys": ([Q, random(2, 5, 2, 2, 8)], {}),
    "all packed": ([random(2, 5, 2, 3, 8), None, None, random(48)], {}),
}


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("form", MULTI_HEAD)
def test_multi_head_attention(form, dtype):
    inputs, settings = MULTI_HEAD[form]
    check("MultiHeadAttention", inputs, dtype, 3, domain=MICROSOFT, num_heads=2, **settings)


@pytest.mark.parametrize("size", [16, 264], ids=["one kernel", "step by step"])
def test_the_standard_attention_has_a_past_a_window_and_a_cap(size):
    q, (k, v), past = random(1, 4, 3, size), random(2, 1, 2, 3, size), random(2, 1, 2, 5, size)
    mask = np.tri(3, 8, 4, dtype=bool)
    mask[1] = False
    settings = {"left_window_size": 3, "right_window_size": 1, "softcap": 3.0}
    check("Attention", [q, k, v, mask, *past], F32, 3, **settings)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_standard_attention_has_tensor_cores(gpu, dtype):
    check("Attention", [random(1, 2, 40, 8), *random(2, 1, 1, 40, 8)], dtype, is_causal=1)
    assert_launched(gpu, {"attention_mma": 1, "elementwise": 1})


@pytest.mark.parametrize("ids", [np.array([3]), np.array([[0, 9, 2]])], ids=["first", "each"])
@pytest.mark.parametrize("shape", [(2, 3, 16), (2, 2, 3, 8)], ids=str)
def test_rotary_embedding(gpu, ids, shape):
    settings = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": len(shape) - 3}
    inputs = [random(*shape), ids, *random(2, 10, 3)]
    check("RotaryEmbedding", inputs, F16, domain=MICROSOFT, **settings)
    with pytest.raises(InvalidArgument, match="culprit"):
        check(
            "RotaryEmbedding", [inputs[0], ids - 4, *inputs[2:]], F16, domain=MICROSOFT, **settings
        )


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def block_weights(rows, depth, bits, size, zeros):
    blocks = -(-depth // size)
    kinds = {"packed": codes(rows, -(-blocks * bits // 8)), "float": 2 + random(rows, blocks)}
    return codes(rows, blocks, size * bits // 8), random(rows, blocks) / 8, kinds.get(zeros)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "bits", "size", "zeros", "kernel"),
    [
        (F32, 1, 1096, 4, 32, None, "multiply_blocks"),
        (F16, 7, 80, 4, 16, "packed", "multiply_blocks"),
        (BF16, 2, 384, 2, 128, "packed", "multiply_blocks"),
        (F32, 3, 96, 8, 64, "float", "multiply_blocks"),
        (F32, 1, 45, 4, 16, "packed", "dequantize_blocks"),
        (F16, 17, 96, 2, 32, None, "dequantize_blocks"),
        (F32, 17, 64, 8, 32, "float", "dequantize_blocks"),
    ],
    ids=str,
)
def test_matmul_nbits(gpu, dtype, rows, depth, bits, size, zeros, kernel):
    inputs = [random(1, rows, depth), *block_weights(7, depth, bits, size, zeros), None, random(7)]
    settings = {"K": depth, "N": 7, "bits": bits, "block_size": size}
    check("MatMulNBits", inputs, dtype, constant=range(1, 6), domain=MICROSOFT, **settings)
    with_library = {"matmul (cuBLASLt)+bias": 1} if kernel == "dequantize_blocks" else {}
    assert_launched(gpu, {kernel: 1, **with_library})


def test_matmul_nbits_with_groups_and_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr("ortcore.kit.tracing.operators.blocks._MAX_WEIGHTS", 1)
    groups = np.arange(48, dtype=np.int32) % 3
    inputs = [random(2, 48), *block_weights(300, 48, 4, 16, "packed"), groups, random(300)]
    check("MatMulNBits", inputs, constant=[4], domain=MICROSOFT, K=48, N=300, block_size=16)
    assert gpu is None or gpu.counts()["dequantize_blocks"] == 2


@pytest.mark.parametrize("kind", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_block_quantized(kind, has_zeros):
    data, zeros = codes(9, 24), codes(9, 2)
    if kind != np.uint8:
        data, zeros = codes(9, 48).astype(kind), codes(9, 3).astype(kind)
    inputs = [data, np.array([[8, -9], [0, 9]]), random(9, 3), zeros if has_zeros else None]
    check("GatherBlockQuantized", inputs, constant=[0, 3], domain=MICROSOFT, block_size=16)


RECURRENT = {
    "RNN": (1, 2, {"activations": ["Elu", "Softsign"], "activation_alpha": [0.5]}),
    "GRU": (3, 2, {"clip": 1.5}),
    "GRU linear": (3, 2, {"linear_before_reset": 1, "layout": 1}),
    "LSTM": (4, 3, {"activations": ["HardSigmoid", "ScaledTanh", "Softplus"] * 2}),
    "LSTM coupled": (4, 3, {"input_forget": 1, "layout": 1}),
}


@pytest.mark.parametrize("form", RECURRENT)
def test_a_recurrent_layer_of_several_blocks(form):
    (gates, outputs, settings), hidden = RECURRENT[form], 12
    states = random(outputs - 1, 2, 5, hidden)
    x, states = random(4, 5, 3), [*states]
    if settings.get("layout"):
        x, states = x.swapaxes(0, 1), [state.swapaxes(0, 1) for state in states]
    weights = [random(2, gates * hidden, n) / 4 for n in (3, hidden)]
    inputs = [x, *weights, random(2, 2 * gates * hidden), np.int32([4, 0, 1, 3, 4]), *states]
    inputs += [random(2, 3 * hidden)] * (gates == 4)
    sizes = {"direction": "bidirectional", "hidden_size": hidden}
    check(form.split()[0], inputs, F32, outputs, **sizes, **settings)


def test_an_lstm_is_three_launches_however_long(gpu):
    inputs = [random(100, 1, 3), random(1, 20, 3), random(1, 20, 5) / 2, random(1, 40)]
    check("LSTM", inputs, F32, 3, constant=[1, 2, 3], hidden_size=5, direction="reverse")
    assert_launched(gpu, {"matmul (cuBLASLt)+bias": 1, "elementwise": 1, "recur": 1})
    with pytest.raises(InvalidArgument, match="culprit"):
        check("LSTM", [*inputs, np.int32([101])], hidden_size=5)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_a_spelled_rms_normalization_is_one_kernel(gpu, dtype):
    """As optimum exports it, after a residual sum."""
    x, gamma = random(2, 3, 8, dtype=dtype), random(8, dtype=dtype)
    nodes = [
        make_node("Add", "xx", "a"),
        make_node("Cast", "a", "w", to=1),
        make_node("Pow", ["w", "two"], "p"),
        make_node("ReduceMean", ["p", "last"], "m"),
        make_node("Add", ["m", "epsilon"], "e"),
        make_node("Sqrt", "e", "s"),
        make_node("Div", ["one", "s"], "i"),
        make_node("Mul", "wi", "n"),
        make_node("Cast", "n", "c", to=np_dtype_to_tensor_dtype(dtype)),
        make_node("Mul", "gc", "y"),
    ]
    constants = dict(zip(["two", "epsilon", "one"], np.float32([2, 0.5, 1])))
    y, _ = run(nodes, {"x": x}, ["y", "a"], {"g": gamma, "last": [-1], **constants})
    exact = 2 * wide(x)[0]
    assert_near(y, exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.5) * gamma, dtype)
    assert_launched(gpu, {"layer_norm": 1} | ({} if dtype == F32 else {"elementwise": 3}))
