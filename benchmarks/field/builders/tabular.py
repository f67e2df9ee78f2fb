"""Classifiers from XGBoost, LightGBM and scikit-learn, trained on generated data."""

import numpy as np

from benchmarks.field.workloads.tabular import NUMERIC_COLUMNS, with_categories

_ROWS, _COLUMNS = 10_000, 30
_TRAINING_TEXTS, _TEST_TEXTS, _WORDS = 2000, 1000, 5000


def _table():
    """The training rows, their labels, and the rows to predict."""
    from sklearn.datasets import make_classification

    rows, labels = make_classification(2 * _ROWS, _COLUMNS, n_informative=15, random_state=0)
    training, test = np.split(rows.astype(np.float32), 2)
    return training, labels[:_ROWS], test


def _save(model, out, name):
    model.graph.name = name  # The converters make up a random one.
    (out / f"tabular/{name}.onnx").write_bytes(model.SerializeToString())


def rows(out, have):
    np.save(out / "tabular/rows.npy", _table()[2])


def boosted_trees(out, have):
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm, convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    training, labels, _ = _table()
    inputs = [("x", FloatTensorType([None, _COLUMNS]))]
    settings = {"n_estimators": 300, "n_jobs": 1, "random_state": 0}
    trees = XGBClassifier(max_depth=6, **settings).fit(training, labels)
    _save(convert_xgboost(trees, initial_types=inputs), out, "xgboost")
    trees = LGBMClassifier(verbose=-1, **settings).fit(training, labels)
    _save(convert_lightgbm(trees, initial_types=inputs, zipmap=False), out, "lightgbm")


def _from_sklearn(classifier):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType

    return convert_sklearn(classifier, initial_types=[("x", FloatTensorType([None, _COLUMNS]))])


def forest(out, have):
    from sklearn.ensemble import RandomForestClassifier

    training, labels, _ = _table()
    trees = RandomForestClassifier(100, max_depth=14, random_state=0).fit(training, labels)
    _save(_from_sklearn(trees), out, "forest")


def pipeline(out, have):
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    training, labels, _ = _table()
    columns = list(range(_COLUMNS))
    scale = make_pipeline(SimpleImputer(), StandardScaler())
    encode = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    features = ColumnTransformer(
        [("n", scale, columns[:NUMERIC_COLUMNS]), ("c", encode, columns[NUMERIC_COLUMNS:])]
    )
    classifier = make_pipeline(features, LogisticRegression())
    _save(_from_sklearn(classifier.fit(with_categories(training), labels)), out, "pipeline")


def _corpus():
    """Texts of made-up words with Zipf's frequencies, and whether each has the tenth word."""
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnop")
    words = ["".join(rng.choice(letters, rng.integers(3, 9))) for _ in range(_WORDS)]
    texts = []
    for _ in range(_TRAINING_TEXTS + _TEST_TEXTS):
        ranks = rng.zipf(1.2, rng.integers(10, 60))
        texts.append(" ".join(words[rank % _WORDS] for rank in ranks))
    return texts, [words[9] in text for text in texts]


def tfidf(out, have):
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts, labels = _corpus()
    (out / "tabular/texts.txt").write_text("\n".join(texts[_TRAINING_TEXTS:]))
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), max_features=10_000)
    classifier = make_pipeline(vectorizer, LogisticRegression())
    classifier.fit(texts[:_TRAINING_TEXTS], labels[:_TRAINING_TEXTS])
    inputs = [("x", StringTensorType([None, 1]))]
    options = {"logisticregression__zipmap": False, "tfidfvectorizer__locale": "C"}
    _save(convert_sklearn(classifier, initial_types=inputs, options=options), out, "tfidf")


RECIPES = {
    rows: ["tabular/rows.npy"],
    boosted_trees: ["tabular/xgboost.onnx", "tabular/lightgbm.onnx"],
    forest: ["tabular/forest.onnx"],
    pipeline: ["tabular/pipeline.onnx"],
    tfidf: ["tabular/tfidf.onnx", "tabular/texts.txt"],
}
