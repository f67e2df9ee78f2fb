"""Estimators at everyday sizes: thousands of rows, tens of features, mostly default settings."""

import functools
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import skl2onnx
from sklearn import (
    base,
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.feature_extraction import text
from sklearn.pipeline import make_pipeline as pipe

from tests.zoo.case import Case, Sample

ROWS, BATCH, FEATURES, CLASSES = 3000, 2000, 40, 5

LOGISTIC, RIDGE = linear_model.LogisticRegression(), linear_model.Ridge()
SCALER, BAYES = preprocessing.StandardScaler(), naive_bayes.GaussianNB()
ONE_HOT = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
FOREST = ensemble.RandomForestClassifier(30, max_depth=10)
VOTERS = [("a", LOGISTIC), ("b", BAYES), ("c", FOREST)]
COLUMNS = compose.make_column_transformer(
    (pipe(impute.SimpleImputer(), SCALER), [f"number{n}" for n in range(6)]),
    (ONE_HOT, [f"word{n}" for n in range(6)]),
)

TABLE = {
    "classes": {
        "kNN": neighbors.KNeighborsClassifier(),
        "kNN-manhattan": neighbors.KNeighborsClassifier(weights="distance", metric="manhattan"),
        "SVC": pipe(SCALER, svm.SVC()),
        "LinearSVC": svm.LinearSVC(),
        "Logistic": pipe(SCALER, LOGISTIC),
        "MLP": neural_network.MLPClassifier((128, 64), max_iter=5),
        "GaussianNB": BAYES,
        "BernoulliNB": naive_bayes.BernoulliNB(),
        "LDA": discriminant_analysis.LinearDiscriminantAnalysis(),
        "QDA": discriminant_analysis.QuadraticDiscriminantAnalysis(),
        "Tree": tree.DecisionTreeClassifier(),
        "ExtraTrees": ensemble.ExtraTreesClassifier(50, max_depth=10),
        "AdaBoost": ensemble.AdaBoostClassifier(n_estimators=30),
        "Bagging": ensemble.BaggingClassifier(max_features=0.5),
        "HistBoosting": ensemble.HistGradientBoostingClassifier(max_iter=30),
        "Voting": ensemble.VotingClassifier(VOTERS, voting="soft", flatten_transform=False),
        "Stacking": ensemble.StackingClassifier(VOTERS, cv=2),
        "Calibrated": calibration.CalibratedClassifierCV(svm.LinearSVC()),
        "Isotonic": calibration.CalibratedClassifierCV(BAYES, method="isotonic", cv=3),
        "OneVsRest": multiclass.OneVsRestClassifier(LOGISTIC),
        "OneVsOne": multiclass.OneVsOneClassifier(svm.LinearSVC()),
        "Mixture": mixture.GaussianMixture(8, max_iter=5),
        "Mixture-diag": mixture.GaussianMixture(8, covariance_type="diag"),
        "KMeans": cluster.KMeans(32),
        "IsolationForest": ensemble.IsolationForest(n_estimators=30),
        "LocalOutlierFactor": neighbors.LocalOutlierFactor(novelty=True),
        "OneClassSVM": svm.OneClassSVM(nu=0.2),
        "PCA": decomposition.PCA(16, whiten=True),
        "KernelPCA": decomposition.KernelPCA(8, kernel="rbf"),
        "Polynomial": pipe(decomposition.PCA(12), preprocessing.PolynomialFeatures(), LOGISTIC),
        "Power": preprocessing.PowerTransformer(),
        "Quantile": preprocessing.QuantileTransformer(n_quantiles=50),
        "KBins": preprocessing.KBinsDiscretizer(encode="onehot-dense"),
        "Normalizer": pipe(preprocessing.RobustScaler(), preprocessing.Normalizer()),
    },
    "values": {
        "Ridge": RIDGE,
        "Poisson": linear_model.PoissonRegressor(),
        "SVR": svm.SVR(),
        "kNN": neighbors.KNeighborsRegressor(weights="distance"),
        "MLP": neural_network.MLPRegressor(max_iter=5),
        "GaussianProcess": gaussian_process.GaussianProcessRegressor(
            gaussian_process.kernels.RBF(8), alpha=0.1, optimizer=None
        ),
        "AdaBoost": ensemble.AdaBoostRegressor(n_estimators=20),
        "Boosting": ensemble.GradientBoostingRegressor(max_features="sqrt"),
    },
    "gaps": {
        "Imputer": pipe(impute.SimpleImputer(), SCALER, LOGISTIC),
        "KNNImputer": impute.KNNImputer(),
    },
    "counts": {
        "MultinomialNB": naive_bayes.MultinomialNB(),
        "CategoricalNB": naive_bayes.CategoricalNB(),
        "OneHot": pipe(ONE_HOT, LOGISTIC),
    },
    "documents": {
        "Counts": pipe(text.CountVectorizer(), naive_bayes.MultinomialNB()),
        "Tfidf": pipe(text.TfidfVectorizer(ngram_range=(1, 2), max_features=5000), LOGISTIC),
    },
    "frame": {"Logistic": pipe(COLUMNS, LOGISTIC), "Forest": pipe(COLUMNS, FOREST)},
    "dicts": {"Logistic": pipe(feature_extraction.DictVectorizer(sparse=False), LOGISTIC)},
}


@functools.cache
def _datasets():
    rng, count = np.random.default_rng(0), ROWS + BATCH
    labels = rng.integers(CLASSES, size=count)
    x = rng.normal(size=(CLASSES, FEATURES))[labels] / 3 + rng.normal(size=(count, FEATURES))
    x = x.astype("f")
    gaps = np.where(rng.random(x.shape) < 0.05, np.nan, x)
    counts = rng.poisson(rng.uniform(1, 4, (CLASSES, FEATURES))[labels]).clip(max=6)
    words = np.array([f"word{number}" for number in range(3000)])
    documents = [" ".join(words[rng.zipf(1.3, 40) % len(words)]) for _ in labels]
    frame = {f"number{n}": gaps[:, n] for n in range(6)}
    frame |= {f"word{n}": words[counts[:, n]].astype(object) for n in range(6)}
    return {
        "classes": (x, labels),
        "values": (x, np.abs(x @ rng.normal(size=FEATURES)) + np.sin(x[:, 0]) + 1),
        "gaps": (gaps[:, :12], labels),
        "counts": (counts, labels),
        "documents": (np.array(documents, object), labels),
        "frame": (pd.DataFrame(frame), labels),
        "dicts": ([dict(zip(words.tolist(), row)) for row in x.tolist()], labels),
    }


def export(path, dataset, name):
    x, y = _datasets()[dataset]
    estimator = base.clone(TABLE[dataset][name])
    seeds = {key: 0 for key in estimator.get_params() if key.endswith("random_state")}
    estimator.set_params(**seeds).fit(x[:ROWS], y[:ROWS])
    # A map holds one row.
    batches = (1,) if dataset == "dicts" else (1, BATCH)
    feeds = [_feed(x[ROWS:][:batch]) for batch in batches]
    types = [(key, _declared(value)) for key, value in feeds[0].items()]
    # ONNX Runtime needs a locale that is installed.
    options = {kind: {"locale": "C.UTF-8"} for kind in (text.CountVectorizer, text.TfidfVectorizer)}
    model = skl2onnx.convert_sklearn(
        estimator, initial_types=types, options=options, target_opset={"": 21, "ai.onnx.ml": 3}
    )
    onnx.save(model, path)
    unknown = [None] * len(model.graph.output)
    return [Sample(f"batch {batch}", feed, unknown) for batch, feed in zip(batches, feeds)]


def _feed(x):
    if isinstance(x, pd.DataFrame):
        return {name: x[[name]].to_numpy() for name in x}
    return {"X": x[0] if isinstance(x, list) else x}


def _declared(value):
    types = skl2onnx.common.data_types
    if isinstance(value, dict):
        return types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1]))
    return type(types.guess_data_type(value)[0][1])([None, *value.shape[1:]])


def cases():
    libraries = ("scikit-learn", "skl2onnx", "onnxruntime")
    for dataset, rows in TABLE.items():
        for name in rows:
            arguments = dataset, name
            yield Case(
                f"everyday/{name}/{dataset}", __name__, arguments, (Path(__file__),), libraries
            )
