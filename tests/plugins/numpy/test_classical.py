"""ai.onnx.ml and strings: what the generated cases and the exports do not reach."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ortcore.errors import InvalidArgument
from ortcore.testing import assert_close, make_model, run_model

ML = "ai.onnx.ml"
NUMPY = ["NumPyExecutionProvider"]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
VOTES = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [1.0, 2.0]}
REGRESSOR = STUMP | {f"target_{name}": values for name, values in VOTES.items()}


def run(op_type, x, *, declared=None, domain=ML, outputs=1, version=3, **attributes):
    names = [f"y{n}" for n in range(outputs)]
    node = helper.make_node(op_type, ["x"], names, "subject", domain=domain, **attributes)
    model = make_model([node], {"x": declared or x}, domains={ML: version})
    results = run_model(model, {"x": x}, NUMPY)
    return results if outputs > 1 else results[0]


def floats(*values):
    return np.array(values, np.float32)


def strings(*values):
    return np.array(values, object)


def map_of(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, None))


def test_zip_map_gives_python_scalars():
    rows = run("ZipMap", floats([0.25, 0.75]), classlabels_int64s=[3, 1])
    assert rows == [{3: 0.25, 1: 0.75}]
    assert {(type(key), type(value)) for key, value in rows[0].items()} == {(int, float)}


@pytest.mark.parametrize(
    ("given", "attributes", "expected"),
    [
        ({5: 1.5, 2: -2.5}, {}, floats([-2.5, 1.5])),
        ({2: 1.5, 0: -2.5}, {"map_form": "SPARSE", "max_map": 4}, floats([-2.5, 0, 1.5, 0])),
        ({5: 1.5, 2: -2.5}, {"cast_to": "TO_INT64"}, np.array([[-2, 1]])),
        ({0: 1.5}, {"cast_to": "TO_STRING"}, strings(["1.500000"])),
        ({1: "9007199254740993", 0: "2.5"}, {"cast_to": "TO_INT64"}, np.array([[2, 2**53 + 1]])),
    ],
)
def test_cast_map(given, attributes, expected):
    is_text = str in map(type, given.values())
    declared = map_of(TensorProto.INT64, TensorProto.STRING if is_text else TensorProto.FLOAT)
    assert_close(run("CastMap", given, declared=declared, **attributes), expected)


@pytest.mark.parametrize(
    ("element", "value", "expected"),
    [(TensorProto.STRING, "a", strings(["", "a"])), (TensorProto.DOUBLE, 0.1, [[0, 0.1]])],
)
def test_dict_vectorizer_keeps_the_values_type(element, value, expected):
    declared = map_of(TensorProto.INT64, element)
    y = run("DictVectorizer", {4: value}, declared=declared, int64_vocabulary=[9, 4])
    assert_close(y, np.array(expected), rtol=0, atol=0)


def test_label_encoder_matches_nan_and_prefers_the_last_key():
    keys = {"keys_floats": [1.0, np.nan, 1.0], "values_int64s": [1, 2, 3]}
    assert run("LabelEncoder", floats(1, np.nan, 4), version=4, **keys).tolist() == [3, 2, -1]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [("SOFTMAX_ZERO", [0.5, 0, 0.5]), ("PROBIT", [1.95996, -np.inf, 1.95996])],
)
def test_post_transform(transform, expected):
    weights = {"coefficients": [1.0, 0.0, 1.0], "targets": 3}
    y = run("LinearRegressor", floats([0.975]), post_transform=transform, **weights)
    assert_close(y, floats(expected), rtol=2e-3)


def test_a_single_target_is_transformed():
    y = run("TreeEnsembleRegressor", floats([0]), post_transform="LOGISTIC", **REGRESSOR)
    assert_close(y, floats([1 / (1 + np.exp(-1))]))


def test_two_classes_with_a_score_each_take_the_higher_and_keep_their_labels():
    votes = {"treeids": [0] * 4, "nodeids": [1, 1, 2, 2], "ids": [0, 1, 0, 1]}
    votes["weights"] = [0.9, 0.1, 0.2, 0.8]
    labels, scores = run(
        "TreeEnsembleClassifier",
        floats([0], [1]),
        outputs=2,
        classlabels_int64s=[5, 7],
        **STUMP,
        **{f"class_{name}": values for name, values in votes.items()},
    )
    assert_close([labels, scores], [np.array([5, 7]), floats([0.9, 0.1], [0.2, 0.8])])


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
@pytest.mark.parametrize(("flag", "expected"), [(1, 1), (0, 2)])
def test_a_missing_value_follows_its_flag(mode, flag, expected):
    form = {"nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF"]}
    form["nodes_missing_value_tracks_true"] = [flag, 0, 0]
    assert run("TreeEnsembleRegressor", floats([np.nan]), **REGRESSOR | form).item() == expected


def test_double_features_are_compared_exactly():
    x = np.array([[0.5], [np.nextafter(0.5, 1)]])
    assert run("TreeEnsembleRegressor", x, **REGRESSOR).tolist() == [[1], [2]]


@pytest.mark.parametrize("rows", [0, 1, 9000])
def test_a_deep_lopsided_tree(rows):
    """Branch n sends x <= n to a leaf worth n, so that rows arrive at every depth."""
    depth = 40
    ids = list(range(2 * depth + 1))
    x = np.random.default_rng(0).uniform(0, depth, (rows, 1)).astype(np.float32)
    y = run(
        "TreeEnsembleRegressor",
        x,
        nodes_treeids=[3] * len(ids),
        nodes_nodeids=ids,
        nodes_modes=["BRANCH_LEQ"] * depth + ["LEAF"] * (depth + 1),
        nodes_featureids=[0] * len(ids),
        nodes_values=[float(n) for n in ids],
        nodes_truenodeids=[depth + n for n in ids],
        nodes_falsenodeids=[n + 1 if n + 1 < depth else 2 * depth for n in ids],
        target_treeids=[3] * (depth + 1),
        target_nodeids=ids[depth:],
        target_ids=[0] * (depth + 1),
        target_weights=[float(n) for n in range(depth + 1)],
    )
    assert_close(y, np.ceil(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_nodeids": [0, 1, 1]}, "same id"),
        ({"nodes_featureids": [1, 0, 0]}, "feature 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"nodes_values": [0.5]}, "nodes_values must have 3"),
        ({"nodes_modes": ["SIDEWAYS", "LEAF", "LEAF"]}, "SIDEWAYS"),
        ({"target_ids": [0, 1], "n_targets": 1}, "target 1"),
        ({"post_transform": "SQUARE"}, "post_transform"),
    ],
)
def test_a_malformed_tree_is_an_error_that_names_the_node(change, message):
    with pytest.raises(InvalidArgument, match=f"'subject'.*{message}"):
        run("TreeEnsembleRegressor", floats([0]), **REGRESSOR | change)


def test_a_wrong_number_of_features_is_an_error():
    with pytest.raises(InvalidArgument, match=r"'subject'.*takes 3 features.*has 2"):
        run("LinearRegressor", floats([1, 2]), coefficients=[1.0] * 3)


def test_radial_kernel_far_from_the_origin():
    form = {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 0.0], "rho": [0.0], "n_supports": 1}
    y = run("SVMRegressor", floats([1e7 + 1]), support_vectors=[1e7], coefficients=[1.0], **form)
    assert_close(y, floats([np.exp(-1)]))


@pytest.mark.parametrize(
    ("locale", "action", "given", "expected"),
    [
        (None, "UPPER", "straße été", "STRAßE ÉTÉ"),
        ("xx_NOWHERE.UTF-8", "LOWER", "ÉTÉ I", "été i"),
        ("tr_TR", "UPPER", "izmir", "İZMİR"),
    ],
)
def test_string_normalizer_needs_no_system_locale(locale, action, given, expected):
    y = run("StringNormalizer", strings(given), domain="", case_change_action=action, locale=locale)
    assert y.tolist() == [expected]


def test_patterns_cannot_backtrack():
    x = strings("a" * 200 + "b", "aaa")
    assert run("RegexFullMatch", x, domain="", pattern="(a+)+").tolist() == [False, True]


def test_a_pattern_outside_re2_is_an_error():
    with pytest.raises(InvalidArgument, match=r"'subject'.*not a valid RE2 pattern"):
        run("RegexFullMatch", strings("a"), domain="", pattern="(?=a)a")


def test_a_double_tensor_of_thresholds_is_not_rounded_to_the_input():
    below = np.nextafter(0.5, 0)
    form = {
        "nodes_values": None,
        "nodes_values_as_tensor": onnx.numpy_helper.from_array(np.full(3, below)),
    }
    assert run("TreeEnsembleRegressor", floats([0.5]), **REGRESSOR | form).item() == 2
