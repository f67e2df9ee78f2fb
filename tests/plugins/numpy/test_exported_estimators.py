"""Real exports of scikit-learn, XGBoost and LightGBM models give ONNX Runtime's answers."""

import warnings

import numpy as np
import pytest

from ortcore.testing import assert_close, open_session

onnxruntime = pytest.importorskip("onnxruntime")
skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import StringTensorType  # noqa: E402
from sklearn import ensemble, impute, linear_model, neural_network, preprocessing, svm, tree  # noqa: E402
from sklearn.feature_extraction import DictVectorizer, FeatureHasher, text  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(240, 5)).astype(np.float32)
WITH_GAPS = np.where(RANDOM.random(X.shape) < 0.15, np.nan, X)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
TARGETS = {
    "binary": np.where(SIGNAL > 0, 7, -2),
    "named": np.array(["low", "middle", "high", "très"])[np.digitize(SIGNAL, [-1, 0, 1])],
}
TRAIN = slice(160)
DOCUMENTS = np.array(
    ["The cat sat on the mat.", "Dogs chase the CAT!", "", "naïve café, a b", "mat cat sat sat"]
)


def assert_agrees(model, feed):
    data = model.SerializeToString()
    peer = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    session = open_session(data, ["NumPyExecutionProvider"], strict=True)
    assert_close(session.run(None, feed), peer.run(None, feed), rtol=1e-4, atol=2e-5)


def exported(estimator, x, y=None, **options):
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimator.fit(x[TRAIN], None if y is None else y[TRAIN])
        return skl2onnx.to_onnx(estimator, x[:1], target_opset={"": 21, "ai.onnx.ml": 3}, **options)


def name_of(estimator):
    return " ".join(repr(estimator).split())[:60]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "estimator",
    [
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(10),
        ensemble.ExtraTreesClassifier(7, max_depth=4),
        ensemble.GradientBoostingClassifier(n_estimators=6),
        ensemble.AdaBoostClassifier(n_estimators=3),
        ensemble.BaggingClassifier(n_estimators=3),
        svm.SVC(),
        svm.SVC(probability=True),
        svm.SVC(kernel="poly", coef0=1, probability=True),
        svm.NuSVC(kernel="sigmoid", nu=0.3),
        svm.LinearSVC(),
        linear_model.LogisticRegression(),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(loss="log_loss"),
        neural_network.MLPClassifier((4,), max_iter=5),
    ],
    ids=name_of,
)
def test_classifier(estimator, target):
    assert_agrees(exported(estimator, X, TARGETS[target]), {"X": X})


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestRegressor(5),
        ensemble.GradientBoostingRegressor(n_estimators=6),
        ensemble.IsolationForest(n_estimators=2),
        svm.SVR(),
        svm.LinearSVR(),
        svm.OneClassSVM(),
        linear_model.LinearRegression(),
        preprocessing.StandardScaler(),
        preprocessing.RobustScaler(),
        preprocessing.MaxAbsScaler(),
        preprocessing.Normalizer(),
        preprocessing.Normalizer("l1"),
        preprocessing.Binarizer(threshold=0.5),
        preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
    ],
    ids=name_of,
)
def test_regressor_or_transformer(estimator):
    assert_agrees(exported(estimator, X, SIGNAL), {"X": X[TRAIN.stop :]})


@pytest.mark.parametrize(
    "estimator", [tree.DecisionTreeRegressor(), linear_model.Ridge()], ids=name_of
)
def test_several_targets(estimator):
    assert_agrees(exported(estimator, X, X[:, :3] * SIGNAL[:, None]), {"X": X})


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.HistGradientBoostingClassifier(max_iter=5),
        ensemble.RandomForestClassifier(5),
        make_pipeline(impute.SimpleImputer(), linear_model.LogisticRegression()),
    ],
    ids=name_of,
)
def test_missing_values(estimator):
    assert_agrees(exported(estimator, WITH_GAPS, TARGETS["binary"]), {"X": WITH_GAPS})


def test_double_thresholds_are_not_rounded():
    x = 1 + X.astype(np.float64) * 1e-3
    estimator = tree.DecisionTreeRegressor(max_depth=4)
    model = exported(
        estimator, x, SIGNAL, final_types=[("y", skl2onnx.common.data_types.FloatTensorType())]
    )
    [y] = open_session(model, ["NumPyExecutionProvider"]).run(None, {"X": x})
    assert_close(y, estimator.predict(x).astype(np.float32)[:, None])


@pytest.mark.parametrize("dtype", [np.int64, str])
@pytest.mark.parametrize(
    "estimator",
    [preprocessing.OneHotEncoder(handle_unknown="ignore"), preprocessing.OrdinalEncoder()],
    ids=name_of,
)
def test_encoder(estimator, dtype):
    x = (X * 2).astype(np.int64).astype(dtype)
    assert_agrees(exported(estimator, x), {"X": x})


def test_dict_vectorizer():
    kinds = skl2onnx.common.data_types
    declared = kinds.DictionaryType(kinds.StringTensorType([1]), kinds.FloatTensorType([1]))
    estimator = DictVectorizer().fit([{"a": 1.0, "b": 2.0}, {"c": 3.0}])
    model = skl2onnx.convert_sklearn(estimator, initial_types=[("X", declared)], target_opset=21)
    assert_agrees(model, {"X": {"c": 0.5, "a": 4.0, "unknown": 1.0}})


@pytest.mark.parametrize(
    "vectorizer",
    [
        text.TfidfVectorizer(),
        text.TfidfVectorizer(ngram_range=(1, 3), sublinear_tf=True, stop_words=["the"]),
        text.CountVectorizer(binary=True, lowercase=False),
        text.CountVectorizer(analyzer="char", ngram_range=(1, 2)),
    ],
    ids=name_of,
)
def test_text_pipeline(vectorizer):
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression())
    # ONNX Runtime needs a locale that is installed.
    options = {id(vectorizer): {"locale": "C.UTF-8"}}
    model = exported(pipeline, DOCUMENTS, np.array([0, 1, 2, 0, 1]), options=options)
    assert_agrees(model, {"X": np.array([*DOCUMENTS, "unseen words, CAT SAT"])})


@pytest.mark.parametrize("classes", [0, 2, 3], ids=["regression", "binary", "multiclass"])
@pytest.mark.parametrize(("library", "prefix"), [("xgboost", "XGB"), ("lightgbm", "LGBM")])
def test_boosting_library(library, prefix, classes):
    module, tools = pytest.importorskip(library), pytest.importorskip("onnxmltools")
    x = np.column_stack([WITH_GAPS, np.digitize(SIGNAL, [-2, -1, 0, 1, 2]) * 5 % 6]).astype("f")
    y = np.digitize(SIGNAL, [0, 1][: classes - 1]) if classes else SIGNAL
    kind = getattr(module, prefix + ("Classifier" if classes else "Regressor"))
    if library == "lightgbm":
        estimator = kind(n_estimators=5, n_jobs=1, min_data_per_group=5, verbose=-1)
        estimator.fit(x, y, categorical_feature=[5])
    else:
        estimator = kind(n_estimators=5, n_jobs=1).fit(x, y)
    declared = [("X", tools.convert.common.data_types.FloatTensorType([None, 6]))]
    assert_agrees(getattr(tools, f"convert_{library}")(estimator, initial_types=declared), {"X": x})


@pytest.mark.parametrize("alternate_sign", [False, True])
def test_feature_hasher(alternate_sign):
    words = np.array([["a", "très"], ["", "abcde"], ["a", "a"], ["twelve bytes", "€"]], object)
    hasher = FeatureHasher(8, input_type="string", dtype=np.float32, alternate_sign=alternate_sign)
    kinds = [("X", StringTensorType([None, 2]))]
    model = skl2onnx.to_onnx(hasher.fit(words), initial_types=kinds, target_opset=18)
    assert "MurmurHash3" in {node.op_type for node in model.graph.node}
    assert_agrees(model, {"X": words})


@pytest.mark.parametrize("opset", [1, 6])
@pytest.mark.parametrize(
    "estimator", [tree.DecisionTreeClassifier(), linear_model.LogisticRegression()], ids=name_of
)
def test_an_export_for_an_old_opset(estimator, opset):
    labels = TARGETS["binary"]
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(preprocessing.StandardScaler(), estimator).fit(X, labels)
        model = skl2onnx.to_onnx(pipeline, X[:1], target_opset={"": opset, "ai.onnx.ml": 1})
    label, scores = open_session(model).run(None, {"X": X})
    assert_close(label, pipeline.predict(X))
    scores = [[*row.values()] for row in scores]
    np.testing.assert_allclose(scores, pipeline.predict_proba(X), atol=1e-5)
