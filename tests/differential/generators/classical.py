"""The ai.onnx.ml domain."""

import itertools

import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.registry import generates

ML = "ai.onnx.ml"
_ORDERINGS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT"]
_MODES = [*_ORDERINGS, "BRANCH_EQ", "BRANCH_NEQ"]
_TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC"]
_WORDS = ["", "a", "b", "ab", "Zoo", "naïve", "日本"]
_FEATURES = 4


def _reals(draw, *shape):
    return draw.random.normal(0, 1, shape).astype(np.float32)


def _features(draw, dtype=np.float32):
    return draw.tensor((draw.integer(1, 6), _FEATURES), dtype, special=False, scale=1.5)


def _labels(draw, count, integers="classlabels_ints"):
    if draw.chance():
        return {"classlabels_strings": _WORDS[1 : count + 1]}
    return {integers: [10 - 3 * n for n in range(count)]}


def _split(draw):
    return draw.choice([-1.0, -0.5, 0.0, 0.5, 1.0, 2.0, -np.inf, np.inf])


def _on_splits(draw, dtype):
    """Features that often equal a split, or are missing."""
    values = [-1, 0, 1, 2, 3] + [0.5, 0.75, np.nan, np.inf, -np.inf] * (np.dtype(dtype).kind == "f")
    return draw.random.choice(values, (draw.integer(1, 12), _FEATURES)).astype(dtype)


def _trees_by_ids(draw, voter, targets):
    """Attributes of the older encoding. `targets(tree)` are what a leaf of that tree votes for."""
    modes, nodes, votes = draw.choice([_ORDERINGS[:1], _ORDERINGS, _MODES]), [], []

    def grow(tree, ids, depth):
        node = next(ids)
        if depth == 0 or draw.chance(0.2):
            nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
            votes.extend((tree, node, target, float(_reals(draw))) for target in targets(tree))
            return node
        place = len(nodes)
        nodes.append(None)
        mode = draw.choice(modes)
        # ONNX Runtime finds NaN unequal even where the flag sends it the other way.
        missing_is_true = draw.integer(mode == "BRANCH_NEQ", 1)
        test = mode, draw.integer(0, _FEATURES - 1), _split(draw), missing_is_true
        nodes[place] = (tree, node, *test, grow(tree, ids, depth - 1), grow(tree, ids, depth - 1))
        return node

    for tree in range(draw.integer(3, 5)):
        grow(tree, itertools.count(), draw.integer(1, 7))
    fields = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{field}" for field in (*fields.split(), "truenodeids", "falsenodeids")]
    names += [f"{voter}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, (*zip(*nodes), *zip(*votes)))))


@generates("TreeEnsembleRegressor", domain=ML)
def tree_regressor(draw):
    count = draw.integer(1, 3)
    targets = draw.choice([lambda tree: range(count), lambda tree: [tree % count]])
    return draw.node(
        _on_splits(draw, np.float32),
        n_targets=count,
        aggregate_function=draw.choice([None, "AVERAGE", "MIN", "MAX"]),
        base_values=draw.maybe(_reals(draw, count)),
        # ONNX Runtime skips the transform of a single target.
        post_transform=draw.choice(_TRANSFORMS) if count > 1 else None,
        **_trees_by_ids(draw, "target", targets),
    ).distrust(REFERENCE, "it has no minimum or maximum of a target that some trees leave out")


@generates("TreeEnsembleClassifier", domain=ML)
def tree_classifier(draw):
    classes = draw.integer(2, 4)
    scored = 1 if classes == 2 else classes
    targets = draw.choice([lambda tree: range(scored), lambda tree: [tree % min(scored, 3)]])
    base = _reals(draw, scored)
    trees = _trees_by_ids(draw, "class", targets)
    trees["class_weights"][0] = -1.0
    return draw.node(
        _on_splits(draw, draw.dtype()),
        outputs=2,
        base_values=base if classes == 4 else draw.maybe(base),
        post_transform=draw.choice(["NONE", "LOGISTIC"] if classes == 2 else _TRANSFORMS),
        **_labels(draw, classes, "classlabels_int64s"),
        **trees,
    ).distrust(REFERENCE, "it takes a margin for a probability", when=classes == 2)


@generates("TreeEnsemble", domain=ML)
def tree_ensemble(draw):
    dtype, count = draw.choice([np.float32, np.float64]), draw.integer(1, 3)
    branches, leaves, members = [], [], []

    def grow(depth, is_root=False):
        if not is_root and (depth == 0 or draw.chance(0.2)):
            leaves.append(draw.integer(0, count - 1))
            return len(leaves) - 1, 1
        place, mode = len(branches), draw.integer(0, 6)
        branches.append(None)
        if mode == 6:
            members.extend([*draw.random.permutation(4)[: draw.integer(1, 3)], np.nan])
        test = mode, _split(draw), draw.integer(0, _FEATURES - 1), draw.integer(0, 1)
        branches[place] = (*test, *grow(depth - 1), *grow(depth - 1))
        return place, 0

    roots = [grow(draw.integer(1, 5), is_root=True)[0] for _ in range(draw.integer(1, 4))]
    modes, splits, *columns = map(list, zip(*branches))
    fields = "featureids missing_value_tracks_true truenodeids trueleafs falsenodeids falseleafs"
    return draw.node(
        _on_splits(draw, dtype),
        aggregate_function=draw.integer(0, 3),
        leaf_targetids=leaves,
        leaf_weights=_reals(draw, len(leaves)).astype(dtype),
        membership_values=np.array(members, dtype) if members else None,
        n_targets=count,
        nodes_modes=np.array(modes, np.uint8),
        nodes_splits=np.array(splits, dtype),
        tree_roots=roots,
        **{f"nodes_{field}": column for field, column in zip(fields.split(), columns)},
    ).distrust(REFERENCE, "it ends a set at 0, and gives extremes for targets without votes")


@generates("LinearRegressor", domain=ML)
def linear_regressor(draw):
    count = draw.integer(1, 3)
    return draw.node(
        _features(draw),
        coefficients=_reals(draw, count * _FEATURES),
        intercepts=_reals(draw, count),
        post_transform=draw.choice(_TRANSFORMS) if count > 1 else None,
        targets=count,
        slack=4,
    )


@generates("LinearClassifier", domain=ML)
def linear_classifier(draw):
    rows = draw.integer(1, 4)
    transforms = ["NONE", "LOGISTIC"] if rows == 1 else [*_TRANSFORMS, "SOFTMAX_ZERO"]
    return draw.node(
        _features(draw, draw.dtype()),
        coefficients=_reals(draw, rows * _FEATURES),
        intercepts=_reals(draw, rows),
        post_transform=draw.choice(transforms),
        outputs=2,
        slack=4,
        **_labels(draw, max(rows, 2)),
    ).distrust(REFERENCE, "it keeps the input's type, and mirrors a lone score another way")


def _kernel(draw, vectors):
    return {
        "kernel_params": [0.25, 0.5, float(draw.integer(2, 4))],
        "kernel_type": draw.choice(["LINEAR", "POLY", "RBF", "SIGMOID"]),
        "support_vectors": _reals(draw, vectors * _FEATURES) if vectors else None,
        "slack": 10,
    }


@generates("SVMRegressor", domain=ML)
def svm_regressor(draw):
    count = draw.integer(0, 5)
    return draw.node(
        _features(draw),
        coefficients=_reals(draw, count or _FEATURES),
        n_supports=count,
        one_class=draw.flag(),
        rho=_reals(draw, 1),
        **_kernel(draw, count),
    )


@generates("SVMClassifier", domain=ML)
def svm_classifier(draw):
    classes = draw.integer(2, 4)
    counts, pairs = [draw.integer(1, 3) for _ in range(classes)], classes * (classes - 1) // 2
    calibration = {"prob_a": -abs(_reals(draw, pairs)), "prob_b": _reals(draw, pairs)}
    return draw.node(
        _features(draw, draw.dtype()),
        coefficients=_reals(draw, (classes - 1) * sum(counts)),
        rho=_reals(draw, pairs),
        vectors_per_class=counts,
        outputs=2,
        **(calibration if draw.chance() else {}),
        **_kernel(draw, sum(counts)),
        **_labels(draw, classes),
    ).distrust(REFERENCE, "it keeps the input's type")


@generates("Scaler", domain=ML)
def scaler(draw):
    offset, scale = _reals(draw, 2, draw.choice([1, _FEATURES]))
    case = draw.node(x := _features(draw, draw.dtype()), offset=offset, scale=scale)
    return case.distrust(REFERENCE, "it keeps the input's type", when=x.dtype != np.float32)


@generates("Normalizer", domain=ML)
def normalizer(draw):
    x = _features(draw, draw.dtype())
    x[0] *= draw.chance()
    case = draw.node(x[0] if draw.chance(0.2) else x, norm=draw.choice([None, "L1", "L2"]))
    return case.distrust(REFERENCE, "it keeps the input's type, and takes the maximum of |X|")


@generates("Binarizer", domain=ML)
def binarizer(draw):
    return draw.node(_features(draw, draw.dtype()), threshold=draw.maybe(1.0))


@generates("Imputer", domain=ML)
def imputer(draw):
    count = draw.choice([1, _FEATURES])
    if draw.chance():
        form = {"imputed_value_int64s": list(range(7, 7 + count)), "replaced_value_int64": -1}
        return draw.node(_on_splits(draw, np.int64), **form)
    replaced = draw.choice([None, np.nan, 0.5])
    x = _on_splits(draw, np.float32)
    return draw.node(x, imputed_value_floats=_reals(draw, count), replaced_value_float=replaced)


@generates("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(draw):
    x, is_invalid = draw.tensor(draw.shape(1, 3, empty=False), draw.dtype()), draw.chance(0.1)
    indices = draw.random.integers(0, x.shape[-1], draw.shape(0, 2, empty=False))
    return draw.node(x, indices + is_invalid * x.shape[-1], invalid=is_invalid)


@generates("FeatureVectorizer", domain=ML)
def feature_vectorizer(draw):
    dtype, count = draw.dtype(), draw.integer(1, 3)
    inputs = [draw.tensor((3, draw.integer(1, 4)), dtype) for _ in range(count)]
    case = draw.node(*inputs, inputdimensions=[draw.integer(1, 4) for _ in inputs])
    return case.distrust(REFERENCE, "it keeps the input's type", when=dtype != np.float32)


_POOLS = {
    "strings": np.array(_WORDS, object),
    "int64s": np.array([0, -1, 2**62, 5, 7]),
    "floats": np.array([0.5, -1, np.inf, 0, 7], np.float32),
}


def _known_and_unknown(draw, kind):
    """Three keys, and a tensor in which they and others occur."""
    pool = _POOLS[kind]
    return draw.random.permutation(pool)[:3], np.asarray(draw.random.choice(pool, draw.shape(1)))


@generates("LabelEncoder", domain=ML)
def label_encoder(draw):
    if draw.version == 1:
        keys, x = _known_and_unknown(draw, "strings")
        case = draw.node(draw.choice([x, np.arange(-1, 5)]), classes_strings=keys, default_int64=9)
        return case.distrust(REFERENCE, "it reads version 1 as a later one")
    source, target = draw.choice(list(_POOLS)), draw.choice(list(_POOLS))
    keys, x = _known_and_unknown(draw, source)
    default = {f"default_{target[:-1]}": _POOLS[target][4]}
    return draw.node(
        x, **{f"keys_{source}": keys, f"values_{target}": _POOLS[target][:3]}, **default
    )


@generates("CategoryMapper", domain=ML)
def category_mapper(draw):
    (names, text), (numbers, x) = (_known_and_unknown(draw, k) for k in ("strings", "int64s"))
    defaults = {"default_int64": draw.maybe(3), "default_string": draw.maybe("?")}
    return draw.node(draw.choice([text, x]), cats_strings=names, cats_int64s=numbers, **defaults)


@generates("OneHotEncoder", domain=ML)
def one_hot_encoder(draw):
    kind = draw.choice(["strings", "int64s"])
    keys, x = _known_and_unknown(draw, kind)
    x = x.astype(np.float32) if kind == "int64s" and draw.chance() else x
    zeros = draw.flag()
    is_invalid = zeros == 0 and not np.isin(x, keys).all()
    return draw.node(x, zeros=zeros, invalid=is_invalid, **{f"cats_{kind}": keys})


@generates("ZipMap", domain=ML)
def zip_map(draw):
    x = _features(draw)
    return draw.node(draw.choice([x, x[0]]), **_labels(draw, _FEATURES, "classlabels_int64s"))
