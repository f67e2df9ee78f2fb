"""Linear models, SVMs, encoders, strings and maps, against the NumPy plugin."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import (
    make_graph,
    make_map_type_proto,
    make_node,
    make_tensor_type_proto,
    make_tensor_value_info,
)
from scipy.spatial import distance

from ortcore.errors import Fail, InvalidArgument
from ortcore.testing import assert_close, make_model, run_model
from tests.plugins.native.support import (
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    session,
)

DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1}


def ml(op_type, inputs="x", outputs="y", **attributes):
    return make_node(op_type, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attributes)


def model_of(nodes, feed, outputs=None, constants=None):
    inputs = {name: (x.dtype, [None, *x.shape[1:]][: x.ndim]) for name, x in feed.items()}
    return make_model(nodes, inputs, outputs, constants, domains=DOMAINS)


def check(nodes, feed, outputs=None, constants=None):
    model = model_of(nodes, feed, outputs, constants)
    opened = session(model)
    assert_close(opened.run(None, feed), run_model(model, feed, [NUMPY]), atol=1e-5)
    assert len(opened.explain().partitions) == 1


def check_bits(node, x):
    model = model_of([node], {"x": x})
    whole = run_every_way(model, {"x": x})
    assert_close(whole, run_model(model, {"x": x}, [NUMPY]), atol=2e-5)
    opened = session(model)
    for rows in (slice(0), slice(5, 6), slice(2, 9)):
        assert_same_bits(opened.run(None, {"x": x[rows]}), [y[rows] for y in whole])


def numbers(*shape, seed=0):
    return random(*shape, seed=seed).ravel().tolist()


@pytest.mark.parametrize(("classes", "scores"), [(2, 1), (7, 7)])
def test_linear_classifier(classes, scores):
    node = ml(
        "LinearClassifier",
        outputs="label y",
        classlabels_ints=range(10, 10 + classes),
        coefficients=numbers(scores, 37),
        intercepts=numbers(scores),
        post_transform="LOGISTIC",
    )
    check_bits(node, random(900, 37))


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_linear_regressor(dtype):
    node = ml("LinearRegressor", targets=3, coefficients=numbers(3, 5), intercepts=numbers(3))
    check([node], {"x": (random(6, 5) * 9).astype(dtype)})


def svm(counts, kernel, is_calibrated):
    classes, total = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    calibration = {"prob_a": numbers(pairs, seed=1), "prob_b": numbers(pairs, seed=2)}
    return ml(
        "SVMClassifier",
        outputs="label y",
        classlabels_ints=range(classes),
        vectors_per_class=counts,
        support_vectors=numbers(total, 6),
        coefficients=numbers(classes - 1, total),
        rho=numbers(pairs),
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        **calibration if is_calibrated else {},
    )


def test_a_calibrated_svm_gives_a_row_the_same_bits_in_any_batch():
    check_bits(svm([9, 0, 21, 5], "RBF", True), random(203, 6))


@pytest.mark.parametrize(
    ("counts", "kernel"), [([3, 4], "LINEAR"), ([3, 17, 2], "POLY"), ([1, 1], "SIGMOID")]
)
def test_svm_margins(counts, kernel):
    check([svm(counts, kernel, False)], {"x": random(11, 6)})


@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor_far_from_the_origin(one_class):
    vectors = (random(19, 3) + 1e4).ravel().tolist()
    given = {"coefficients": numbers(19), "kernel_params": [0.5, 0.0, 0.0], "rho": [0.1]}
    node = ml(
        "SVMRegressor",
        n_supports=19,
        support_vectors=vectors,
        kernel_type="RBF",
        one_class=one_class,
        **given,
    )
    check([node], {"x": random(9, 3) + 1e4})


def distance_scan(*steps, **attributes):
    nodes = [make_node("Identity", ["rows"], ["same"]), make_node("Sub", ["rows", "one"], ["v0"])]
    for n, step in enumerate(steps):
        given = {"axes": [1], "keepdims": 0} if step.startswith("Reduce") else {}
        nodes.append(make_node(step, [f"v{n}"], [f"v{n + 1}"], **given))
    sides = ["rows", "one"], ["same", f"v{len(steps)}"]
    ports = ([make_tensor_value_info(name, 1, None) for name in side] for side in sides)
    body = make_graph(nodes, "body", *ports)
    scan = make_node("Scan", ["x", "v"], ["_", "y"], body=body, num_scan_inputs=1, **attributes)
    return make_model([scan], {"x": (np.float32, [None, 5])}, ["y"], {"v": random(37, 5)}, opset=12)


@pytest.mark.parametrize(("steps", "power"), [(["ReduceSumSquare"], 2), (["Abs", "ReduceSum"], 1)])
def test_a_scan_of_distances(steps, power):
    x = random(9, 5)
    (y,) = run_every_way(distance_scan(*steps), {"x": x})
    assert_close(y, (abs(random(37, 5)[:, None] - x) ** power).sum(2))


@pytest.mark.parametrize(
    "model",
    [distance_scan("ReduceSum"), distance_scan("ReduceSumSquare", scan_input_directions=[1])],
)
def test_other_scans_are_loops(model):
    feed = {"x": random(3, 5)}
    assert_close(run(model, feed), run_model(model, feed, [NUMPY]))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_cdist(metric):
    node = make_node("CDist", ["x", "v"], ["y"], domain="com.microsoft", metric=metric)
    x, vectors = random(9, 5), random(37, 5)
    model = model_of([node], {"x": x}, None, {"v": vectors})
    expected = np.float32(distance.cdist(x, vectors, metric))
    assert_close(run_every_way(model, {"x": x}), [expected])
    assert_close(run_model(model, {"x": x}, [NUMPY]), [expected])


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    x = random(5, 21)
    x[0], x[1], x[2, 20] = 0, -abs(x[1]), np.nan
    check([ml("Normalizer", norm=norm)], {"x": x})


def test_a_pipeline_is_one_partition():
    x = np.round(random(30, 5) * 2)
    x[::4, 1] = np.nan
    nodes = [
        ml("ArrayFeatureExtractor", "x run", "a"),
        ml("Imputer", "a", "b", imputed_value_floats=[1.0, 2.0], replaced_value_float=np.nan),
        ml("Scaler", "b", "c", offset=[1.0, 2.0], scale=[3.0, 0.5]),
        ml("ArrayFeatureExtractor", "x scattered", "d"),
        ml("Binarizer", "d", "e", threshold=1.0),
        ml("OneHotEncoder", "x", "f", cats_int64s=[0, -1, 2]),
        make_node("Flatten", ["f"], ["g"]),
        ml("FeatureVectorizer", "c e g", "h", inputdimensions=[3, 2, 15]),
        ml(
            "LinearClassifier",
            "h",
            "label scores",
            classlabels_strings=["a", "é", ""],
            coefficients=numbers(3, 20),
            post_transform="SOFTMAX",
        ),
        ml("ZipMap", "scores", "maps", classlabels_strings=["a", "é", ""]),
    ]
    constants = {"run": np.array([1, 2]), "scattered": np.array([4, 0, 3])}
    for rows in (x, x[:0]):
        check(nodes, {"x": rows}, ["label", "maps", "scores"], constants)


@pytest.mark.parametrize("count", [1, 2, 40])
def test_zip_map_gives_python_scalars(count):
    x = random(3, count)
    (maps,) = run(model_of([ml("ZipMap", classlabels_int64s=range(count))], {"x": x}), {"x": x})
    assert maps == [dict(enumerate(row)) for row in x.tolist()]
    assert {(type(key), type(value)) for key, value in maps[0].items()} == {(int, float)}


@pytest.mark.parametrize("repeats", [1, 9])
def test_strings_are_moved_and_looked_up(repeats):
    a = np.array([["red"], ["\0red"], [""], ["grün"]] * repeats, object)
    b = np.array([["blue", "red"]] * len(a), object)
    nodes = [
        ml("LabelEncoder", "a", "c", keys_strings=["", "red"], values_strings=["none", "blue"]),
        make_node("Concat", ["a", "b", "c"], ["joined"], axis=1),
        ml("ArrayFeatureExtractor", "joined picks", "picked"),
        ml("OneHotEncoder", "joined", "hot", cats_strings=["grün", "blue", "none", "red"]),
        ml("CategoryMapper", "a", "numbers", cats_strings=["\0red", ""], cats_int64s=[5, 6]),
    ]
    check(nodes, {"a": a, "b": b}, ["picked", "hot", "numbers"], {"picks": np.array([3, 0, 1])})


def test_label_encoder_matches_nan_and_both_zeros_and_prefers_the_last_key():
    x = np.array([np.nan, 0.0, -0.0, 2.0, 3.0], np.float32)
    node = ml("LabelEncoder", keys_floats=[2.0, -0.0, np.nan, 2.0], values_int64s=[1, 2, 3, 4])
    assert run(model_of([node], {"x": x}), {"x": x})[0].tolist() == [3, 2, 2, 4, -1]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ml("OneHotEncoder", "i", cats_int64s=[0, 1], zeros=0), "categories"),
        (ml("ArrayFeatureExtractor", "x i"), "out of range"),
        (ml("LinearRegressor", coefficients=[1.0, 2.0, 3.0]), "features"),
        (ml("Scaler", offset=[1.0, 2.0, 3.0], scale=[1.0, 2.0, 3.0]), "offset"),
    ],
)
def test_bad_input_is_an_error(node, message):
    inputs = {"x": (np.float32, [None, None]), "i": (np.int64, [None])}
    opened = session(make_model([node], inputs, domains=DOMAINS))
    with pytest.raises((Fail, InvalidArgument), match=message):
        opened.run(None, {"x": random(2, 2), "i": np.array([0, -1])})


def test_an_output_that_is_asked_for_twice_is_two_arrays():
    x = random(2, 3)
    first, second = session(model_of([ml("Binarizer")], {"x": x})).run(["y", "y"], {"x": x})
    assert_same_bits([first], [second])
    assert not np.shares_memory(first, second)


def test_a_dict_becomes_a_row():
    nodes = [
        ml("DictVectorizer", "x", "row", string_vocabulary=["a", "b", "c"]),
        ml("Binarizer", "row"),
    ]
    model = make_model(nodes, {"x": random(1)}, ["row", "y"], domains=DOMAINS)
    numbers = make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(make_map_type_proto(TensorProto.STRING, numbers))
    opened = session(model)
    expected = [np.float32([[-1, 0, 2.5]]), np.float32([[0, 0, 1]])]
    assert_same_bits(opened.run(None, {"x": {"c": 2.5, "other": 7, "a": -1}}), expected)
    with pytest.raises((Fail, InvalidArgument), match="DictVectorizer"):
        opened.run(None, {"x": {"a": "text"}})
