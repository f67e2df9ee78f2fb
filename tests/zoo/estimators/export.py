"""Fitting an estimator, converting it as its users do, and asking it for its own answers."""

import functools

import numpy as np
import onnx
import onnxmltools
import pandas as pd
import skl2onnx
from scipy import sparse
from skl2onnx.common.data_types import guess_data_type
from sklearn import base
from sklearn.ensemble import IsolationForest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

from tests.zoo.case import Sample
from tests.zoo.estimators.datasets import DATASETS, TEST, TRAIN
from tests.zoo.estimators.table import TABLE

# The estimator's methods that may be behind an output, by the output's name.
_METHODS = {
    "label": ("predict",),
    "output_label": ("predict",),
    "GPmean": ("predict",),
    "probabilities": ("predict_proba", "decision_function"),
    "output_probability": ("predict_proba", "decision_function"),
    "scores": ("decision_function", "transform"),
    "score_samples": ("score_samples",),
    "variable": ("predict", "transform"),
}


def export(path, dataset, index, batches):
    """The batch size is fixed if only one is given."""
    estimator, x = _fitted(dataset, index), DATASETS[dataset].x[TEST]
    model = _convert(estimator, _feed(x), batches[0] if len(batches) == 1 else None)
    onnx.save(model, path)
    return [
        Sample(
            f"batch {batch}",
            _feed(x[:batch]),
            [_answer(estimator, output.name, x[:batch]) for output in model.graph.output],
        )
        for batch in batches
    ]


@functools.cache
def _fitted(dataset, index):
    estimator, data = base.clone(TABLE[dataset][index]), DATASETS[dataset]
    seeds = {key: 0 for key in estimator.get_params() if key.endswith("random_state")}
    return estimator.set_params(**seeds).fit(_in_float64(data.x[TRAIN]), data.y[TRAIN])


def _convert(estimator, feed, batch):
    types = [
        (name, type(guess_data_type(value)[0][1])([batch, *value.shape[1:]]))
        for name, value in feed.items()
    ]
    library = type(estimator).__module__.split(".")[0]
    if library != "sklearn":
        [(name, declared)] = types
        declared = onnxmltools.convert.common.data_types.FloatTensorType(declared.shape)
        convert = getattr(onnxmltools, f"convert_{library}")
        return convert(estimator, initial_types=[(name, declared)])
    options = {}
    for step in [estimator, *estimator.get_params().values()]:
        if isinstance(step, CountVectorizer):
            options[id(step)] = {"locale": "C.UTF-8"}  # ONNX Runtime needs one that is installed.
        elif isinstance(step, GaussianMixture | BayesianGaussianMixture):
            options[id(step)] = {"score_samples": True}
    # This converter picks an opset that skl2onnx then rejects.
    opsets = {"": 21, "ai.onnx.ml": 3} if isinstance(estimator, IsolationForest) else None
    return skl2onnx.convert_sklearn(
        estimator, initial_types=types, options=options, target_opset=opsets
    )


def _feed(x):
    if isinstance(x, pd.DataFrame):
        return {name: x[[name]].to_numpy() for name in x}
    return {"X": x}


def _answer(estimator, output, x):
    for method in _METHODS.get(output, ()):
        if hasattr(estimator, method):
            answer = getattr(estimator, method)(_in_float64(x))
            return answer.toarray() if sparse.issparse(answer) else answer
    return None


def _in_float64(x):
    if isinstance(x, pd.DataFrame):
        return x.astype(dict.fromkeys(x.select_dtypes("float32"), float))
    return x.astype(float) if x.dtype == np.float32 else x
