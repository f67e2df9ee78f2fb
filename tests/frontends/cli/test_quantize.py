"""`ortcore quantize`. Every file that it writes is checked, and run on ONNX Runtime too."""

import collections
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_node, make_tensor_value_info
from onnx.numpy_helper import from_array, to_array

import ortcore
from ortcore.graph import saved_model
from ortcore_cli.tools.error import relative_error

peer = pytest.importorskip("onnxruntime", reason="the files are for ONNX Runtime too")

NUMPY = "NumPyExecutionProvider"
# Half a step of rounding, on normal weights and activations, gives errors of about 1% and 8%.
LIMITS = {"int8": 0.025, "int4": 0.11}
both = pytest.mark.parametrize("target", LIMITS)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def declared(name, array):
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return make_tensor_value_info(name, kind, [None] * array.ndim)


def save(nodes, feed, outputs, weights, opset=17, **options):
    """`outputs` has an array of each one's type and rank."""
    inputs, results = ([declared(*item) for item in side.items()] for side in (feed, outputs))
    tensors = [from_array(array, name) for name, array in weights.items()]
    graph = make_graph(nodes, "g", inputs, results, tensors)
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnx.save(model, "m.onnx", **options)


def save_product(x, w, **options):
    save([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"y": x}, {"w": w}, **options)


def operators():
    return collections.Counter(node.op_type for node in onnx.load("q.onnx").graph.node)


def on_peer(feed, path="q.onnx"):
    return peer.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)


@pytest.fixture
def check(command):
    """Quantizes m.onnx, and compares both runtimes' answers with the exact ones."""

    def run(target, feed, exact, *more, provider=NUMPY):
        report = command(f"quantize m.onnx --output q.onnx --json --to {target}", *more)
        onnx.checker.check_model("q.onnx", full_check=True)
        ours = ortcore.InferenceSession("q.onnx", providers=[provider]).run(None, feed)
        for outputs in (ours, on_peer(feed)):
            assert relative_error(outputs, exact) < LIMITS[target]
        return report

    return run


@both
@pytest.mark.parametrize("shape", [(3, 64), (2, 3, 45), (97,), (0, 32)])
def test_matmul_of_any_size(check, target, shape):
    x, w = normal(*shape), normal(shape[-1], 77)
    save_product(x, w)
    report = check(target, {"x": x}, [x.astype(float) @ w], provider="CPUExecutionProvider")
    expected = {"int8": {"DynamicQuantizeLinear", "MatMulInteger"}, "int4": {"MatMulNBits"}}[target]
    assert expected <= set(operators()) and "MatMul" not in operators()
    assert report["after"]["bytes"] == Path("q.onnx").stat().st_size < report["before"]["bytes"] / 2


@pytest.mark.parametrize("size", [16, 128])
def test_block_size(check, size):
    x, w = normal(4, 200), normal(200, 40)
    save_product(x, w)
    check("int4", {"x": x}, [x @ w], "--block-size", size)
    assert list(onnx.load("q.onnx").graph.initializer[0].dims) == [40, -(-200 // size), size // 2]


@both
@pytest.mark.parametrize(
    "given", [{"transB": 1}, {"transA": 1, "alpha": -0.5, "beta": 3.0}, {"beta": 0.0}]
)
def test_gemm(check, target, given):
    a, b, c = normal(5, 48), normal(48, 30), 5 * normal(30)
    x, w = (m.T.copy() if given.get(key) else m for m, key in ((a, "transA"), (b, "transB")))
    save([make_node("Gemm", [*"xwc"], ["y"], **given)], {"x": x}, {"y": x}, {"w": w, "c": c})
    check(target, {"x": x}, [given.get("alpha", 1) * a @ b + given.get("beta", 1) * c])
    assert "Gemm" not in operators()


@both
@pytest.mark.parametrize("width", [64, 41])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_tied_embedding_is_stored_once(check, target, width, dtype):
    table, x, ids = normal(2048, width, dtype=dtype), normal(2, width, dtype=dtype), [[0, 7, -1]]
    nodes = [
        make_node("Gather", ["table", "ids"], ["rows"]),
        make_node("Transpose", ["table"], ["head"]),
        make_node("MatMul", ["x", "head"], ["y"]),
        make_node("MatMul", ["x", "copy"], ["z"]),
    ]
    feed, y = {"x": x, "ids": np.int64(ids)}, x.astype(float) @ table.T
    save(nodes, feed, {"rows": table[ids], "y": x, "z": x}, {"table": table, "copy": table.T})
    report = check(target, feed, [table[ids], y, y])
    large = [t for t in onnx.load("q.onnx").graph.initializer if len(t.raw_data) > table.size / 3]
    assert len(large) == 1 and len(report["quantized"]) == 3 and not report["float_bytes"]
    with pytest.raises(ortcore.errors.InvalidArgument, match="Gather"):
        ortcore.InferenceSession("q.onnx").run(None, feed | {"ids": np.int64([[2048]])})


def test_an_untied_embedding_keeps_8_bits_and_a_small_table_stays(check):
    words, positions, ids = normal(2048, 32), normal(512, 32), np.int64([3, 500])
    nodes = [make_node("Gather", [name, "ids"], [name[0]]) for name in ("words", "positions")]
    save(nodes, {"ids": ids}, {"w": words, "p": words}, {"words": words, "positions": positions})
    check("int4", {"ids": ids}, [words[ids], positions[ids]])
    rounded, same = on_peer({"ids": ids})
    assert 0 < relative_error(rounded, words[ids]) < 0.01 and np.array_equal(same, positions[ids])


@both
def test_bfloat16_is_computed_in_float32(command, target):
    x, w = normal(3, 64, dtype=ml_dtypes.bfloat16), normal(64, 40, dtype=ml_dtypes.bfloat16)
    save_product(x, w)
    command(f"quantize m.onnx --output q.onnx --to {target}")
    (y,) = ortcore.InferenceSession("q.onnx", providers=[NUMPY]).run(None, {"x": x})
    assert y.dtype == x.dtype
    assert relative_error(y, x.astype(float) @ w.astype(float)) < LIMITS[target]


@both
@pytest.mark.parametrize("flag", [True, False])
def test_branches_with_their_own_and_outer_weights(check, target, flag):
    x, inner, outer = normal(3, 64), normal(64, 64, seed=1), normal(64, 64)
    own = [make_node("MatMul", ["x", "inner"], ["a"], "same")]
    captured = [
        make_node("Transpose", ["outer"], ["turned"]),
        make_node("MatMul", ["x", "turned"], ["b"], "same"),
    ]
    branches = {
        "then_branch": make_graph(own, "t", [], [declared("a", x)], [from_array(inner, "inner")]),
        "else_branch": make_graph(captured, "e", [], [declared("b", x)]),
    }
    feed = {"x": x, "flag": np.array(flag)}
    save([make_node("If", ["flag"], ["y"], **branches)], feed, {"y": x}, {"outer": outer})
    report = check(target, feed, [x @ (inner if flag else outer.T)])
    assert report["after"]["bytes"] < report["before"]["bytes"] / 2.5


@both
@pytest.mark.parametrize("opset", [6, 7, 9, 10])
@pytest.mark.parametrize("clips", [False, True])
def test_old_opsets_keep_their_meaning(check, target, opset, clips):
    x, w, c = normal(3, 64), normal(64, 40), normal(40)
    last = make_node("Clip", ["p"], ["y"], min=0.0) if clips else make_node("Relu", ["p"], ["y"])
    gemm = make_node("Gemm", [*"xwc"], ["p"], **({"broadcast": 1} if opset < 7 else {}))
    save([gemm, last], {"x": x}, {"y": x}, {"w": w, "c": c}, opset)
    check(target, {"x": x}, [np.maximum(x @ w + c, 0)])
    if target == "int8":
        assert ("DynamicQuantizeMatMul" if clips else "MatMulInteger") in operators()


def test_no_two_products_can_saturate_16_bits(check):
    x, w = np.ones((4, 64), np.float32), np.sign(normal(1, 32)) * (1 + normal(64, 32) / 50)
    save_product(x, w)
    check("int8", {"x": x}, [x @ w])
    codes = to_array(onnx.load("q.onnx").graph.initializer[0]).astype(int)
    assert 255 * 120 < 255 * np.abs(codes[1:] + codes[:-1]).max() < 2**15


@both
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_zeros_stay_zeros_at_any_scale(check, target, scale):
    x, w = normal(3, 96), normal(96, 40) * np.float32(scale)
    w[:, 5], w[:32] = 0, 0
    save_product(x, w)
    check(target, {"x": x}, [x.astype(float) @ w])
    assert not on_peer({"x": x})[0][:, 5].any()


def test_the_search_beats_rounding_between_each_blocks_extremes(command):
    w = normal(256, 64)
    save_product(w, w)
    command("quantize m.onnx --output q.onnx --to int4")
    session = ortcore.InferenceSession("q.onnx", providers=[NUMPY])
    (ours,) = session.run(None, {"x": np.eye(256, dtype=np.float32)})
    blocks = w.reshape(8, 32, 64)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    step = (high - low) / 15
    zero = np.rint(-low / step)
    plain = (np.clip(np.rint(blocks / step) + zero, 0, 15) - zero) * step
    assert relative_error(ours, w) < 0.97 * relative_error(plain, blocks)


def test_the_weights_of_large_inputs_are_rounded_with_more_care(command):
    x, w, scale = normal(64, 64), normal(64, 256), np.where(np.arange(64) % 16, 1, 30).astype("f")
    errors = []
    for scaling in ("Mul", "Div"):  # Only the first is how a normalization ends.
        nodes = [make_node(scaling, ["x", "s"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
        save(nodes, {"x": x}, {"y": x}, {"w": w, "s": scale if scaling == "Mul" else 1 / scale})
        command("quantize m.onnx --output q.onnx --to int4")
        errors.append(relative_error(on_peer({"x": x}), [x * scale @ w]))
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize(
    ("w", "reason"),
    [
        (np.where(normal(32, 32) > 2, np.inf, 1).astype("f"), "not all finite"),
        (np.where(normal(32, 32) > 2, np.nan, 1).astype("f"), "not all finite"),
        (normal(32, 32, dtype=float), "float64"),
        (normal(4, 32), "too few"),
        (normal(2, 32, 32), "not one matrix"),
    ],
)
def test_nothing_to_quantize_is_an_error_with_the_reason(command, w, reason):
    save_product(w, w)
    error = command("quantize m.onnx --output q.onnx --to int8", status=1)
    assert "nothing to quantize" in error and reason in error and not Path("q.onnx").exists()


def test_the_interface_and_metadata_survive(command):
    x, weights = normal(3, 32), {"w": normal(32, 32), "b": normal(32)}
    nodes = [make_node("MatMul", ["x", "w"], ["p"]), make_node("Add", ["p", "b"], ["y"])]
    save(nodes, {"x": x, **weights}, {"y": x}, weights)
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {"alphabet": "abc"})
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "m.onnx")
    assert "no longer be fed" in command("quantize m.onnx --output q.onnx --to int4")
    session = peer.InferenceSession("q.onnx")
    assert session.get_modelmeta().custom_metadata_map == {"alphabet": "abc"}
    ports = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
    assert [(p.name, p.shape[0]) for p in ports[:2]] == [("x", "batch"), ("y", "batch")]
    assert [port.name for port in ports[2:]] == ["b"]


def test_external_data_is_read_written_and_never_overwritten(check, command, monkeypatch):
    x, w = normal(3, 128), normal(128, 128)
    save_product(x, w, save_as_external_data=True, location="other.onnx.data")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for output in ("m.onnx", "./m.onnx", "other.onnx.data", "other.onnx"):
        assert "model itself" in command(f"quantize m.onnx --output {output} --to int8", status=1)
    assert "folder" in command("quantize m.onnx --output . --to int8", status=1)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(saved_model, "_MAX_INLINE_WEIGHT_BYTES", 1000)
    report = check("int4", {"x": x}, [x @ w])
    assert report["files"] == ["q.onnx", "q.onnx.data"] and report["before"]["bytes"] > w.nbytes


def test_a_failed_write_leaves_the_old_file(command, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is full")

    save_product(normal(3, 32), normal(32, 32))
    Path("q.onnx").write_text("old")
    monkeypatch.setattr(Path, "replace", fail)
    assert "disk is full" in command("quantize m.onnx --output q.onnx --to int8", status=1)
    assert Path("q.onnx").read_text() == "old" and len(list(Path().iterdir())) == 2


@both
def test_a_tolerance_spares_the_node_that_matters(command, target):
    """One of twenty like layers has huge weights on inputs that are always zero."""
    x, weights = normal(16, 32), {f"w{n}": normal(32, 32, seed=n) for n in range(20)}
    x[:, 0], weights["w7"][0] = 0, 1e4
    nodes = [make_node("MatMul", ["x", name], [f"y{name}"], name) for name in weights]
    nodes.append(make_node("Sum", [f"y{name}" for name in weights], ["y"]))
    save(nodes, {"x": x}, {"y": x}, weights)
    np.save("x.npy", x)
    line = f"quantize m.onnx --output q.onnx --to {target} --providers {NUMPY} --input x.npy"
    report = command(line, "--json", "--tolerance", 1.2 * LIMITS[target])
    error = relative_error(on_peer({"x": x}), on_peer({"x": x}, "m.onnx"))
    assert report["spared"] == ["w7"] and len(report["quantized"]) == 19
    assert report["after"]["error"] == pytest.approx(error, rel=0.05) and error < LIMITS[target]
    assert report["before"]["error"] == 0 and report["before"]["ms"] and report["after"]["ms"]


def test_samples_give_a_table_and_a_tolerance_needs_them(command, perceptron, feed):
    onnx.save(perceptron, "m.onnx")
    np.savez("x.npz", **feed)
    line = f"quantize m.onnx --output q.onnx --to int8 --providers {NUMPY}"
    assert "needs samples" in command(line, "--tolerance", 0.1, status=1)
    assert "nothing was written" in command(line, "--input", "x.npz", "--tolerance", 0, status=1)
    assert not Path("q.onnx").exists()
    rows = command(line, "--input", "x.npz").splitlines()
    assert [row.split()[0] for row in rows[:5]] == ["before", "size", "time", "speed", "error"]
