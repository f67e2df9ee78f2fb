import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

from ortcore.errors import Fail, InvalidArgument
from ortcore.testing import assert_close, make_model, run_model
from tests.plugins.native.support import (
    NATIVE,
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    session,
)

ML = "ai.onnx.ml"
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
# Few values, so that features often equal thresholds.
VALUES = [-np.inf, -2, -1, -1e-45, -0.0, 0.0, 1e-45, 0.5, 1, 3, np.inf, np.nan]
FEATURES = 300


def forest(trees, depth, targets, *, voter="target", votes=1, width=5):
    """Uneven trees with every mode. With one vote to a leaf, a tree has one target."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def grow(tree, level):
        number, at = 3 * len(nodes) + 7, len(nodes)
        nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
        if level == depth or rng.random() < min(0.1 + 0.05 * level, 0.45):
            chosen = [tree % targets] if votes == 1 else rng.integers(targets, size=votes).tolist()
            weights.extend((tree, number, target, rng.normal()) for target in chosen)
        else:
            test = str(rng.choice(MODES)), int(rng.integers(width)), float(rng.choice(VALUES))
            children = grow(tree, level + 1), grow(tree, level + 1)
            nodes[at] = tree, number, *test, *children, int(rng.integers(2))
        return number

    for tree in range(trees):
        grow(tree, 0)
    names = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{name}" for name in (*names, "missing_value_tracks_true")]
    names += [f"{voter}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, (*zip(*nodes), *zip(*weights)))))


def features(rows, dtype=np.float32):
    values = VALUES if np.dtype(dtype).kind == "f" else range(-3, 5)
    return np.random.default_rng(1).choice(values, (rows, FEATURES)).astype(dtype)


def model_of(op_type, dtype=np.float32, **attributes):
    outputs = ["label", "y"] if op_type.endswith("Classifier") else ["y"]
    node = make_node(op_type, ["x"], outputs, "trees", domain=ML, **attributes)
    version = 5 if op_type == "TreeEnsemble" else 3
    return make_model([node], {"x": (dtype, [None, None])}, domains={ML: version})


@pytest.mark.parametrize(
    ("trees", "depth", "targets", "votes"),
    [(1, 0, 1, 1), (9, 20, 3, 1), (11, 4, 19, 4)],
)
def test_a_row_has_the_same_bits_in_any_batch(trees, depth, targets, votes):
    """The deep trees read too many features for keys to be stored, and the shallow ones few."""
    given = forest(trees, depth, targets, votes=votes, width=FEATURES if depth > 4 else 5)
    model = model_of("TreeEnsembleRegressor", n_targets=targets, base_values=[0.5], **given)
    x = features(1003)
    (y,) = run_every_way(model, {"x": x})
    assert_close([y], run_model(model, {"x": x}, [NUMPY]))
    opened = session(model)
    for rows in (slice(0), slice(5, 6), slice(3, 10), slice(2, 19), slice(100, 400)):
        assert_same_bits(opened.run(None, {"x": x[rows]}), [y[rows]])


@pytest.mark.parametrize(
    ("aggregate", "votes", "dtype"),
    [("AVERAGE", 1, np.int64), ("MIN", 1, np.float64), ("MAX", 2, np.float32)],
)
def test_aggregates_and_input_types(aggregate, votes, dtype):
    given = forest(5, 6, 7, votes=votes)
    model = model_of(
        "TreeEnsembleRegressor", dtype, n_targets=8, aggregate_function=aggregate, **given
    )
    feed = {"x": features(77, dtype)}
    assert_close(run(model, feed), run_model(model, feed, [NUMPY]))


@pytest.mark.parametrize(
    ("classes", "voted", "transform", "is_positive"),
    [
        (2, 1, "LOGISTIC", False),
        (2, 1, "NONE", True),
        (2, 2, "SOFTMAX", False),
        (5, 4, "SOFTMAX_ZERO", False),
        (3, 3, "PROBIT", True),
    ],
)
def test_classifiers(classes, voted, transform, is_positive):
    given = forest(9, 4, voted, voter="class")
    if is_positive:
        given["class_weights"] = [abs(weight) / 9 for weight in given["class_weights"]]
    labels = [f"class {n}" for n in range(classes)]
    model = model_of(
        "TreeEnsembleClassifier", classlabels_strings=labels, post_transform=transform, **given
    )
    feed = {"x": features(50)}
    assert_close(run(model, feed), run_model(model, feed, [NUMPY]))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("missing_is_true", [0, 1])
def test_sets_of_any_size(dtype, missing_is_true):
    sets = [[], [3], [0, 1, 2, 2, -7], list(range(-20, 20, 3))]

    def tensor(values):
        return numpy_helper.from_array(np.array(values, dtype))

    count = len(sets)
    model = model_of(
        "TreeEnsemble",
        dtype,
        n_targets=count,
        tree_roots=range(count),
        nodes_modes=numpy_helper.from_array(np.full(count, 6, np.uint8)),
        nodes_featureids=[0] * count,
        nodes_splits=tensor([0] * count),
        nodes_truenodeids=range(count),
        nodes_trueleafs=[1] * count,
        nodes_falsenodeids=[count] * count,
        nodes_falseleafs=[1] * count,
        nodes_missing_value_tracks_true=[missing_is_true] * count,
        membership_values=tensor([value for own in sets for value in (*own, np.nan)]),
        leaf_targetids=[*range(count), 0],
        leaf_weights=tensor([1] * count + [0]),
    )
    x = np.array([*np.arange(-22, 22, 0.5), -0.0, np.inf, np.nan], dtype)[:, None]
    expected = np.hstack([np.isin(x, own) | np.isnan(x) & bool(missing_is_true) for own in sets])
    assert_same_bits(run(model, {"x": x}), [expected.astype(dtype)])


def stump(**changes):
    given = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [1, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [1.0, 2.0],
    }
    return model_of("TreeEnsembleRegressor", n_targets=1, **given | changes)


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "no node 9"),
        ({"nodes_nodeids": [0, 1, 1]}, "same id"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature"),
        ({"nodes_featureids": [2, 0, 0]}, "feature 2"),
        ({"nodes_featureids": [2**63 - 1, 0, 0]}, "feature"),
        ({"nodes_values": [0.0]}, "3 values"),
        ({"target_ids": [0, 1]}, "target"),
        ({"target_nodeids": [1, 5]}, "no node 5"),
    ],
)
def test_a_malformed_tree_is_an_error(changes, message):
    with pytest.raises((Fail, InvalidArgument), match=message):
        run_model(stump(**changes), {"x": random(9, 2)}, [NATIVE])
