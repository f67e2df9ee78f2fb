"""Models below opset 7. Expected values follow the old definitions, in NumPy."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_function, make_graph, make_node, make_opsetid

import ortcore
from ortcore.graph.old_opsets import OLDEST_OPSET
from ortcore.testing import assert_close, make_model, open_session, run_model
from tests.core.fakes import NUMPY

F = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, F)


X, C = normal(2, 3, 3, 3), normal(3)
POSITIVE, CHANNELS = abs(X) + 1, C[:, None, None]


def model_of(op_type, opset, x, *constants, shape="fixed", outputs=1, **attributes):
    weights = {f"w{n}": constant for n, constant in enumerate(constants)}
    results = [f"y{n}" for n in range(outputs)]
    node = make_node(op_type, ["x", *weights], results, "subject", **attributes)
    sizes = {"fixed": x.shape, "free": [None] * x.ndim, "unranked": None}[shape]
    return make_model([node], {"x": (x.dtype, sizes)}, results, weights, opset=opset)


def check(op_type, opset, x, *constants, expected, shape="free", **attributes):
    expected = expected if isinstance(expected, list) else [expected]
    model = model_of(
        op_type, opset, x, *constants, shape=shape, outputs=len(expected), **attributes
    )
    assert_close(run_model(model, {"x": x}, [NUMPY]), expected, 1e-5, 1e-6)


BINARY = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power},
    **{"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
    **{"Equal": np.equal, "Greater": np.greater, "Less": np.less},
}


@pytest.mark.parametrize("op_type", BINARY)
@pytest.mark.parametrize("shape", ["fixed", "free", "unranked"])
def test_broadcasting_starts_at_the_axis(op_type, shape):
    def typed(values):
        if op_type in ("And", "Or", "Xor"):
            return values > 0
        return (abs(values) + 1).astype(np.int32 if op_type == "Equal" else F)

    for sizes, axis, lined_up in [
        ((3,), 1, (3, 1, 1)),
        ((3,), 2, (3, 1)),
        ((3,), 3, (3,)),
        ((3,), None, (3,)),
        ((2,), 0, (2, 1, 1, 1)),
        ((3, 3), 1, (3, 3, 1)),
        ((3, 3), -1, (3, 3)),
        ((1, 1), 3, ()),
        ((), 1, ()),
    ]:
        x, b = typed(X), np.asarray(typed(normal(*sizes)))
        given = {"expected": BINARY[op_type](x, b.reshape(lined_up)), "shape": shape}
        check(op_type, 6, x, b, broadcast=1, axis=axis, **given)


UNARY = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Clip": lambda x: x,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Exp": np.exp,
    "Floor": np.floor,
    "HardSigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "LeakyRelu": lambda x: np.where(x < 0, x / 100, x),
    "Log": np.log,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Selu": lambda x: 1.0507 * np.where(x < 0, 1.6732 * np.expm1(x), x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    **dict.fromkeys(("Max", "Mean", "Min", "Sum", "Dropout"), lambda x: x),
}


@pytest.mark.parametrize("op_type", UNARY)
def test_consumed_inputs_are_only_a_hint(op_type):
    x = POSITIVE if op_type in ("Log", "Sqrt") else X
    check(op_type, 1, x, expected=UNARY[op_type](x), consumed_inputs=[0])


M, SCALE, VARIANCE = normal(4, 3), normal(3, seed=1), abs(normal(3, seed=2)) + 1
STATISTICS = SCALE, C, C, VARIANCE


def normalized(mean, variance):
    return (X - mean) / np.sqrt(variance + F(1e-5)) * SCALE[:, None, None] + CHANNELS


NORMALIZED = normalized(CHANNELS, VARIANCE[:, None, None])
PADDED = np.pad(X, [(0, 0), (0, 0), (1, 3), (2, 0)], constant_values=5)
LINE = F([[[[0, 2, 4]]]])
CASES = [
    ("Add", 1, [X, C], X + CHANNELS, {"broadcast": 1, "axis": 1, "consumed_inputs": [0, 0]}),
    ("Add", 6, [X, X], X + X, {"axis": 1}),
    ("AveragePool", 1, [LINE], F([[[[0, 1, 3]]]]), {"kernel_shape": [1, 2], "pads": [0, 1, 0, 0]}),
    ("BatchNormalization", 1, [X, *STATISTICS], NORMALIZED, {"is_test": 1, "consumed_inputs": [0]}),
    ("BatchNormalization", 6, [X, *STATISTICS], NORMALIZED, {"is_test": 1, "spatial": 0}),
    ("BatchNormalization", 6, [X, *STATISTICS], NORMALIZED, {}),
    ("Cast", 1, [X * 9], (X * 9).astype(np.int64), {"to": "INT64"}),
    ("Clip", 1, [X], np.minimum(X, 0.5), {"max": 0.5}),
    ("Concat", 1, [X, -X], np.concatenate([X, -X], 1), {}),
    ("Concat", 3, [X, -X], np.concatenate([X, -X]), {"axis": 0}),
    ("Dropout", 6, [X], X, {"is_test": 1}),
    ("Dropout", 6, [X], X, {"is_test": 0, "ratio": 0.0}),
    ("Gemm", 1, [M, M, C], M.T @ M + 2 * C, {"broadcast": 1, "transA": 1, "beta": 2.0}),
    ("Gemm", 6, [M, M, M @ M.T], 2 * M @ M.T, {"transB": 1}),
    ("GlobalLpPool", 1, [X], abs(X).sum((2, 3), keepdims=True), {"p": 1.0}),
    ("LpPool", 1, [X], np.linalg.norm(X, axis=3, keepdims=True), {"kernel_shape": [1, 3]}),
    ("PRelu", 1, [X, C], np.where(X < 0, X * CHANNELS, X), {"consumed_inputs": [0, 0]}),
    ("PRelu", 6, [X, C], np.where(X < 0, X * CHANNELS, X), {"shape": "unranked"}),
    ("PRelu", 6, [X, CHANNELS], np.where(X < 0, X * CHANNELS, X), {}),
    ("PRelu", 6, [X, C[:1]], np.where(X < 0, X * C[0], X), {}),
    ("PRelu", 6, [C, SCALE], np.where(C < 0, C * SCALE, C), {}),
    ("Pad", 1, [X], PADDED, {"paddings": [0, 0, 1, 2, 0, 0, 3, 0], "value": 5.0}),
    ("Split", 1, [X], np.split(X, [1], 1), {"axis": 1, "split": [1, 2]}),
    ("Split", 1, [X, F([2, 1])], np.split(X, [2], 2), {"axis": 2}),
    ("Split", 1, [X], np.split(X, 2), {}),
    ("Tile", 1, [X, F(2), F(1)], np.concatenate([X, X], 1), {}),
    ("Upsample", 1, [X], X.repeat(2, 2).repeat(3, 3), {"height_scale": 2.0, "width_scale": 3.0}),
    (
        "Upsample",
        6,
        [LINE],
        F([[[[0, 1, 2, 3, 4, 4]]]]),
        {"height_scale": 1.0, "width_scale": 2.0, "mode": "bilinear"},
    ),
    (
        "InstanceNormalization",
        1,
        [X, SCALE, C],
        normalized(X.mean((2, 3), keepdims=True), X.var((2, 3), keepdims=True)),
        {"consumed_inputs": [0]},
    ),
]


@pytest.mark.parametrize(("op_type", "opset", "operands", "expected", "attributes"), CASES)
def test_changed_definitions(op_type, opset, operands, expected, attributes):
    check(op_type, opset, *operands, expected=expected, **attributes)


def test_reshape_has_its_shape_in_an_attribute():
    model = make_model([make_node("Reshape", ["x"], ["y"], shape=[0, -1])], {"x": X}, opset=4)
    assert_close(run_model(model, {"x": X}, [NUMPY]), [X.reshape(2, -1)])


@pytest.mark.parametrize("is_test", [0, 1])
def test_batch_normalization_with_five_outputs_trains_unless_told_otherwise(is_test):
    model = model_of("BatchNormalization", 6, X, *STATISTICS, outputs=5, is_test=is_test)
    del model.graph.output[1:]
    trained = normalized(X.mean((0, 2, 3), keepdims=True), X.var((0, 2, 3), keepdims=True))
    assert_close(
        run_model(model, {"x": X}, [NUMPY]), [NORMALIZED if is_test else trained], 1e-4, 1e-5
    )


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_compute_as_in_opset_7(op_type, gates):
    x, weights = normal(5, 2, 3), (normal(1, 4 * gates, 3), normal(1, 4 * gates, 4))
    newer = model_of(op_type, 7, x, *weights, outputs=2, hidden_size=4).SerializeToString()
    expected = onnxruntime.InferenceSession(newer).run(None, {"x": x})
    check(op_type, 1, x, *weights, expected=expected, hidden_size=4, output_sequence=1)


def test_every_definition_that_changed_is_tried_here():
    schemas = onnx.defs.get_all_schemas_with_history()
    names = [s.name for s in schemas if not s.domain and s.since_version <= OLDEST_OPSET]
    tried = {*BINARY, *UNARY, *(case[0] for case in CASES), "Reshape", "RNN", "GRU", "LSTM"}
    assert {name for name in names if names.count(name) > 1} == tried


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "reason"),
    [
        ("Add", [X, M], {"broadcast": 1, "axis": 3}, "does not fit"),
        ("Add", [X, C], {"broadcast": 1, "axis": -2}, "does not fit"),
        ("BatchNormalization", [X, *STATISTICS], {"is_test": 0}, "training"),
        ("BatchNormalization", [X, *STATISTICS], {"is_test": 1, "outputs": 5}, "undefined"),
        ("Cast", [X], {"to": "REAL"}, "name of a type"),
        ("Dropout", [X], {"is_test": 0}, "training"),
        ("GlobalLpPool", [X], {"p": 2.5}, "whole number"),
        ("Reshape", [X], {}, "no shape"),
        ("Tile", [X, F(np.nan), F(0)], {}, "constant number"),
        ("Tile", [X, F(2), F(4)], {}, "one axis"),
    ],
)
def test_what_opset_7_cannot_say_is_refused(op_type, operands, attributes, reason):
    model = model_of(op_type, 6 if op_type == "BatchNormalization" else 1, *operands, **attributes)
    with pytest.raises(ortcore.NotImplemented, match=f"'subject'.*{reason}"):
        open_session(model, [NUMPY])


def test_opset_0_defines_nothing():
    with pytest.raises(ortcore.InvalidGraph, match="opset 0"):
        open_session(model_of("Cast", 0, X, to=1), [NUMPY])


def biased(output="y"):
    return make_node("Add", ["x", "b"], [output], broadcast=1, axis=1)


def test_bodies_and_functions_are_converted():
    then, otherwise = (
        make_graph([node], "branch", [], [onnx.ValueInfoProto(name="r")])
        for node in (biased("r"), make_node("Bias", ["x", "b"], ["r"], domain="local"))
    )
    choice = make_node("If", ["c"], ["y"], then_branch=then, else_branch=otherwise)
    model = make_model([choice], {"x": X, "c": np.array(True)}, None, {"b": C}, opset=6)
    imports = [make_opsetid("", 6)]
    model.functions.append(make_function("local", "Bias", ["x", "b"], ["y"], [biased()], imports))
    for condition in (True, False):
        assert_close(run_model(model, {"x": X, "c": condition}), [X + CHANNELS])


def test_a_model_from_before_opset_imports_opens():
    model = make_model([biased()], {"x": X, "b": C}, None, {"b": C})
    model.ir_version = 2
    model.ClearField("opset_import")
    assert_close(run_model(model, {"x": X}), [X + CHANNELS])


def test_external_data_pickles_and_saved_models(tmp_path):
    model = make_model([biased()], {"x": X}, {"y": X}, {"b": C}, opset=6)
    onnx.save(model, tmp_path / "old.onnx", save_as_external_data=True, size_threshold=0)
    options = ortcore.SessionOptions(optimized_model_filepath=tmp_path / "new.onnx")
    session = ortcore.InferenceSession(tmp_path / "old.onnx", options)
    saved = onnx.load(tmp_path / "new.onnx")
    onnx.checker.check_model(saved, full_check=True)
    for opened in (session, pickle.loads(pickle.dumps(session)), open_session(saved)):
        assert_close(opened.run(None, {"x": X}), [X + CHANNELS])
