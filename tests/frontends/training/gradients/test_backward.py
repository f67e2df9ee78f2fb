"""`backward` on whole models: its interface, its errors, and the forms that it emits."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.helper import make_function, make_node, make_opsetid

import ortcore
from ortcore import errors
from ortcore.testing import assert_close, make_model, open_session, run_model
from ortcore.training import backward, gradient_rule
from ortcore_training.gradients.table import RULES
from tests.frontends.training.gradients.cases.drawing import Draw, ints
from tests.frontends.training.gradients.checking import (
    NUMPY,
    assert_gradients_match,
    loss_nodes,
    run_on_peer,
)

r = Draw(0)


def with_loss(nodes, inputs, constants=None, dtype=np.float64, **options):
    nodes = [*nodes, *loss_nodes([nodes[-1].output[0]], dtype)]
    return make_model(nodes, inputs, {"loss": (dtype, ())}, constants, **options)


def emitted(graph):
    return Counter(node.op_type for node in graph.graph.node if "_grad/" in node.name)


def perceptron(dtype=np.float32, **options):
    weights = {"w": r(3, 3), "b": r(3), "unused": r(2, 2)}
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Add", ["h", "b"], ["biased"]),
        make_node("Tanh", ["biased"], ["t"]),
        make_node("MatMul", ["t", "w"], ["z"]),
        make_node("Add", ["z", "t"], ["y"]),
    ]
    weights = {name: (array / 2).astype(dtype) for name, array in weights.items()}
    return with_loss(nodes, {"x": (dtype, ["batch", "length", 3])}, weights, dtype, **options)


def perceptron_gradients(model, x):
    w, b, unused = (onnx.numpy_helper.to_array(t).astype(float) for t in model.graph.initializer)
    rows = x.reshape(-1, 3).astype(float)
    t = np.tanh(rows @ w + b)
    dy = np.cos(t @ w + t)
    dh = (dy @ w.T + dy) * (1 - t * t)
    return [t.T @ dy + rows.T @ dh, (dh @ w.T).reshape(x.shape), 0 * unused, dh.sum(0)]


@pytest.mark.parametrize(
    ("dtype", "opset", "tolerance"),
    [(np.float32, 7, 1e-5), (np.float64, 13, 1e-12), (np.float16, 23, 3e-2)],
)
def test_has_the_models_inputs_and_then_the_loss_and_the_gradients(dtype, opset, tolerance):
    model = perceptron(dtype, opset=opset)
    before = model.SerializeToString()
    graph = backward(model, "loss", ["w", "x", "unused", "b"])
    assert model.SerializeToString() == before
    onnx.checker.check_model(graph, full_check=True)
    assert graph.graph.input == model.graph.input
    names = [output.name for output in graph.graph.output]
    assert names == ["loss", "w_grad", "x_grad", "unused_grad", "b_grad"]
    session = open_session(graph, ["NativeExecutionProvider"], strict=True)
    for shape in ((2, 4, 3), (1, 1, 3), (0, 2, 3)):
        feed = {"x": r(*shape).astype(dtype)}
        expected = [array.astype(dtype) for array in perceptron_gradients(model, feed["x"])]
        assert_close(session.run(None, feed)[1:], expected, tolerance, tolerance)
        if feed["x"].size:
            assert_close(run_on_peer(graph, feed)[1:], expected, tolerance, tolerance)


def test_computes_only_what_is_asked_and_sums_only_what_was_broadcast():
    everything = emitted(backward(perceptron(), "loss", ["w", "b", "x"]))
    assert [everything[op] for op in ("Gemm", "MatMul", "ReduceSum", "Equal")] == [2, 2, 1, 0]
    bias_alone = emitted(backward(perceptron(), "loss", ["b"]))
    assert [bias_alone[op] for op in ("Gemm", "MatMul")] == [0, 1]


def test_a_transposed_weights_gradient_is_one_product_and_no_transpose():
    nodes = [make_node("Transpose", ["w"], ["turned"]), make_node("MatMul", ["x", "turned"], ["y"])]
    feed = {"x": r(2, 3, 4), "w": r(5, 4)}
    graph = backward(model := with_loss(nodes, feed), "loss", ["w"])
    assert (emitted(graph)["Gemm"], emitted(graph)["Transpose"]) == (1, 0)
    assert_gradients_match(model, feed, ["w"], graph)


def test_a_part_of_a_split_may_have_no_name():
    nodes = [make_node("Split", ["x"], ["y", ""], num_outputs=2)]
    assert_gradients_match(with_loss(nodes, {"x": (np.float64, [None])}), {"x": r(5)}, ["x"])


def test_sizes_are_followed_through_shape_arithmetic():
    nodes = [
        make_node("Shape", ["x"], ["leading"], end=2),
        make_node("Concat", ["leading", "heads"], ["split"], axis=0),
        make_node("Reshape", ["x", "split"], ["q"]),
        make_node("Reshape", ["q", "rows"], ["flat"]),
        make_node("Shape", ["x"], ["shape"]),
        make_node("Reshape", ["flat", "shape"], ["merged"]),
        make_node("Mul", ["merged", "x"], ["y"]),
    ]
    constants = {"heads": ints(2, -1), "rows": ints(-1, 4)}
    model = with_loss(nodes, {"x": (np.float64, [None, None, 4])}, constants)
    graph = backward(model, "loss", ["x"])
    assert "ReduceSum" not in emitted(graph)
    assert_gradients_match(model, {"x": r(2, 3, 4)}, ["x"], graph)


@pytest.mark.parametrize("declared", [["n", "m"], None])
def test_either_operand_may_have_size_one_only_at_run_time(declared):
    nodes = [make_node("Mul", ["a", "b"], ["product"]), make_node("Add", ["product", "a"], ["y"])]
    model = with_loss(nodes, dict.fromkeys("ab", (np.float64, declared)))
    graph = backward(model, "loss", ["a", "b"])
    shapes = [((2, 3), (2, 3)), ((1, 3), (2, 1)), ((2, 3), (1, 1)), ((1, 3), (0, 3))]
    for a, b in shapes + [((3,), (4, 2, 1))] * (declared is None):
        feed = {"a": r(*a), "b": r(*b)}
        expected = assert_gradients_match(model, feed, ["a", "b"], graph)
        assert_close(run_model(graph, feed)[1:], expected)


def test_what_a_branch_shows_of_sizes_does_not_hold_outside_it():
    def branch(op_type, **given):
        node = make_node(op_type, ["a", "b"], [op_type], **given)
        total = make_node("ReduceSum", [op_type], [f"{op_type}/sum"], keepdims=0)
        output = onnx.helper.make_tensor_value_info(total.output[0], onnx.TensorProto.DOUBLE, ())
        return onnx.helper.make_graph([node, total], op_type, [], [output])

    branches = {"then_branch": branch("Concat", axis=1), "else_branch": branch("Sub")}
    nodes = [
        make_node("If", ["joins"], ["total"], **branches),
        make_node("Sum", ["a", "b", "total"], ["y"]),
    ]
    inputs = {"a": (np.float64, [None, 2]), "b": (np.float64, [None, 2]), "joins": (bool, ())}
    feed = {"a": r(1, 2), "b": r(3, 2), "joins": np.array(False)}
    assert_gradients_match(with_loss(nodes, inputs), feed, ["a", "b"])


def test_spelled_layer_normalization_and_gelu_become_single_nodes():
    steps = [
        ("Sub", "x mean", "centred"),
        ("Pow", "centred two", "square"),
        ("ReduceMean", "square", "variance"),
        ("Add", "variance epsilon", "padded"),
        ("Sqrt", "padded", "deviation"),
        ("Div", "centred deviation", "unit"),
        ("Mul", "unit scale", "scaled"),
        ("Add", "scaled bias", "h"),
        ("Div", "h root", "argument"),
        ("Erf", "argument", "curve"),
        ("Add", "curve one", "gate"),
        ("Mul", "h gate", "doubled"),
        ("Mul", "doubled half", "activation"),
        # The pattern's inner values may have other readers.
        ("Add", "activation mean", "y"),
    ]
    nodes = [
        make_node(op, inputs.split(), [output], **({"axes": [-1]} if op == "ReduceMean" else {}))
        for op, inputs, output in [("ReduceMean", "x", "mean"), *steps]
    ]
    numbers = {"two": 2, "epsilon": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    feed = {"x": r(3, 5), "scale": r(5), "bias": r(5)}

    def model(dtype):
        inputs = {name: array.astype(dtype) for name, array in feed.items()}
        constants = {name: dtype(number) for name, number in numbers.items()}
        return with_loss(nodes, inputs, constants, dtype, opset=11), inputs

    expected = assert_gradients_match(*model(np.float64), list(feed))
    single, inputs = model(np.float32)
    graph = backward(single, "loss", feed)
    assert {"LayerNormalization", "Gelu"} <= {node.op_type for node in graph.graph.node}
    assert_close(run_on_peer(graph, inputs)[1:], list(map(np.float32, expected)), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("masking", "guard"), [("Add", "is_nan"), ("Where", "is_nan"), ("Add", "blind")]
)
def test_masked_keys_and_guarded_rows_give_no_nan(masking, guard):
    visible = np.array([[True, False, True], [False] * 3])
    operands = ["x", "bias"] if masking == "Add" else ["visible", "x", "hidden"]
    nodes = [
        make_node(masking, operands, ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("IsNaN", ["weights"], ["is_nan"]),
        make_node("Where", [guard, "zero", "weights"], ["y"]),
    ]
    constants = {"visible": visible, "bias": np.where(visible, 0, -np.inf), "hidden": -np.inf}
    feed = {"x": r(2, 3)}
    model = with_loss(nodes, feed, {**constants, "zero": 0.0, "blind": [[False], [True]]})
    (gradient,) = assert_gradients_match(model, feed, ["x"])
    assert (gradient[~visible] == 0).all()


def test_many_repeated_indices_add_up_on_the_peers_threads():
    table, ids = np.zeros((3, 64), np.float32), np.tile(ints(0, -1, 2, 0), 5000)
    model = with_loss(
        [make_node("Gather", ["table", "ids"], ["y"])], {"ids": ids}, {"table": table}, np.float32
    )
    _, found = run_on_peer(backward(model, "loss", ["table"]), {"ids": ids}, threads=4)
    assert_close(found, table + np.float32([[10000], [0], [10000]]), 0, 0)


@pytest.mark.parametrize("providers", [NUMPY, ["NativeExecutionProvider"]])
def test_dropout_in_training_passes_the_gradient_of_what_it_kept(providers):
    feed = {"x": r.positive(40, 50).astype(np.float32)}
    nodes = [make_node("Dropout", ["x", "ratio", "training"], ["y"])]
    model = with_loss(nodes, feed, {"ratio": np.float32(0.25), "training": True}, np.float32)
    graph = backward(model, "loss", ["x"], outputs=["y"])
    for _, dx, y in (run_model(graph, feed, providers, strict=True), run_on_peer(graph, feed)):
        assert 0.2 < (y == 0).mean() < 0.3
        assert_close(dx, np.where(y == 0, 0, np.cos(y) / np.float32(0.75)), 1e-5, 1e-6)


@pytest.mark.parametrize("op_type", ["Bernoulli", "RandomNormalLike", "RandomUniformLike"])
def test_noise_is_drawn_once_and_has_no_gradient(op_type):
    feed = {"x": r.positive(20) / 2}
    nodes = [make_node(op_type, ["x"], ["noise"]), make_node("Mul", ["x", "noise"], ["y"])]
    graph = backward(with_loss(nodes, feed), "loss", ["x"], outputs=["noise"])
    _, dx, noise = run_model(graph, feed, NUMPY)
    assert_close(dx, np.cos(feed["x"] * noise) * noise)


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_a_quantized_activation_passes_the_gradient_unless_it_saturates(domain):
    feed = {"x": np.float32([-7, -4.9, 0.3, 2.1, 122.4, 123])}
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], domain=domain),
        make_node("DequantizeLinear", ["codes", "scale", "zero"], ["y"], domain=domain),
    ]
    model = with_loss(nodes, feed, {"scale": np.float32(0.5), "zero": np.uint8(10)}, np.float32)
    expected = np.cos(np.float32([-5, -5, 0.5, 2, 122.5, 122.5])) * np.float32([0, 1, 1, 1, 1, 0])
    assert_close(run_on_peer(backward(model, "loss", ["x"]), feed)[1], expected)


def test_functions_and_overridable_initializers():
    square = [
        make_node("Mul", ["a", "a"], ["square"]),
        make_node("Squeeze", ["square"], ["b"], axes=[0]),
    ]
    feed = {"x": r(1, 3), "w": r(3)}
    nodes = [make_node("Square", ["x"], ["h"], domain="local"), make_node("Mul", ["h", "w"], ["y"])]
    model = with_loss(nodes, feed, {"w": np.ones(3)}, opset=11)
    imports = [make_opsetid("", 11)]
    model.functions.append(make_function("local", "Square", ["a"], ["b"], square, imports))
    graph = backward(model, "loss", ["x", "w"])
    onnx.checker.check_model(graph, full_check=True)
    assert_close(
        run_on_peer(graph, feed)[1:], assert_gradients_match(model, feed, ["x", "w"], graph)
    )


def test_external_data_is_read_from_a_path_and_otherwise_left_where_it_is(tmp_path):
    model, feed = perceptron(), {"x": np.float32(r(2, 2, 3))}
    expected = np.float32(perceptron_gradients(model, feed["x"])[0])
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    assert_close(run_model(backward(path, "loss", ["w"]), feed, NUMPY)[1], expected, 1e-5, 1e-5)
    graph = backward(onnx.load(path, load_external_data=False), "loss", ["w"])
    assert not any(t.raw_data for t in graph.graph.initializer if t.name in ("w", "b"))
    onnx.save(graph, tmp_path / "backward.onnx")
    assert_close(run_model(tmp_path / "backward.onnx", feed, NUMPY)[1], expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("loss", "wrt", "message"),
    [
        ("cost", ["w"], "no value 'cost'. Its outputs are 'loss'"),
        ("y", ["w"], "must be one floating-point number"),
        ("loss", ["h"], "'h' is neither an initializer nor an input"),
        ("loss", ["w", "w"], "has a name twice"),
        ("loss", ["count"], "'count' has no gradient"),
    ],
)
def test_bad_names_are_refused(loss, wrt, message):
    model = perceptron()
    model.graph.initializer.append(onnx.numpy_helper.from_array(ints(1), "count"))
    with pytest.raises(errors.InvalidArgument, match=message):
        backward(model, loss, wrt)


def test_a_node_without_a_rule_is_an_error_only_where_a_gradient_must_pass():
    feed = {"a": r(2, 2), "b": r()}
    nodes = [make_node("Det", ["a"], ["d"], "volume"), make_node("Mul", ["d", "b"], ["y"])]
    assert_gradients_match(with_loss(nodes, feed), feed, ["b"])
    with pytest.raises(errors.NotImplemented, match="Det node 'volume': it has no rule"):
        backward(with_loss(nodes, feed), "loss", ["a"])


def test_a_form_that_a_rule_does_not_know_is_refused():
    nodes = [make_node("ScatterND", ["x", "at", "x"], ["y"], "blend", reduction="mean")]
    model = with_loss(nodes, {"x": r(2)}, {"at": ints([0], [0])}, opset=29)
    with pytest.raises(errors.NotImplemented, match="'blend': its reduction is 'mean'"):
        backward(model, "loss", ["x"])


def test_a_gradient_does_not_vanish_in_integer_arithmetic():
    nodes = [
        make_node("QuantizeLinear", ["x", "scale"], ["codes"]),
        make_node("MatMulInteger", ["codes", "w"], ["y"], "product"),
    ]
    constants = {"scale": np.float32(0.1), "w": np.ones((2, 2), np.uint8)}
    model = with_loss(nodes, {"x": (np.float32, [1, 2])}, constants, np.float32)
    with pytest.raises(errors.NotImplemented, match="MatMulInteger node 'product'"):
        backward(model, "loss", ["x"])


def test_a_user_adds_a_rule_for_a_custom_operator(request):
    @ortcore.custom_op("com.example")
    def Power(x, *, exponent):
        return x**exponent

    def gradient_with(rule):
        gradient_rule("Power", domain="com.example")(rule)
        options = ortcore.SessionOptions()
        options.register_custom_op(Power)
        graph = backward(model, "loss", ["x"], custom_ops=[Power])
        return ortcore.InferenceSession(graph, options, NUMPY).run(["x_grad"], {"x": x})[0]

    request.addfinalizer(lambda: RULES.pop(("com.example", "Power"), None))
    x = r(2, 3)
    nodes = [make_node("Power", ["x"], ["y"], "cube", domain="com.example", exponent=3)]
    model = with_loss(nodes, {"x": x})
    found = gradient_with(lambda call, dy, x, *, exponent: dy * exponent * call.y / x)
    assert_close(found, np.cos(x**3) * 3 * x**2)
    with pytest.raises(
        errors.NotImplemented, match=r"'cube'.*unexpected keyword argument 'exponent'"
    ):
        gradient_with(lambda call, dy, x: dy)
    with pytest.raises(errors.InvalidGraph, match=r"'cube' gives for 'x' has shape \(3, 2\)"):
        gradient_with(lambda call, dy, x, **_: x.swap())
