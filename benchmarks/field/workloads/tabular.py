"""Classifiers of rows and texts, a row a call and in bulk. The answer is class 1's probability."""

from functools import partial

import numpy as np

from benchmarks.field.tasks import Task, Workload

NUMERIC_COLUMNS = 24


def with_categories(rows):
    """The rows with their last columns rounded into nine categories."""
    numbers, others = np.split(rows, [NUMERIC_COLUMNS], axis=1)
    return np.hstack([numbers, others.round().clip(-4, 4)])


def _mixed_rows(path):
    return with_categories(np.load(path))


def _texts(path):
    return np.array(path.read_text().splitlines(), object)[:, None]


class Prediction(Task):
    def __init__(self, runtime, model, data, *, load, batch, calls):
        super().__init__()
        self._session = runtime.open(model)
        rows = load(data)
        starts = (call * batch % len(rows) for call in range(calls))
        self._feeds = [{"x": rows[start : start + batch]} for start in starts]

    def run(self):
        # A call takes microseconds, so the results are taken apart together, after the last.
        batches = [self._session.run(None, feed)[1] for feed in self._feeds]
        if isinstance(batches[0], np.ndarray):
            return np.concatenate(batches)[:, 1]
        return np.array([by_class[1] for batch in batches for by_class in batch], np.float32)


def _predict(model, size, batch, calls, load=np.load, data="rows.npy"):
    start = partial(Prediction, load=load, batch=batch, calls=calls)
    return Workload(f"{model}_{size}", start, (f"tabular/{model}.onnx", f"tabular/{data}"))


WORKLOADS = (
    _predict("xgboost", "1row", 1, 2000),
    _predict("xgboost", "10k", 10_000, 1),
    _predict("lightgbm", "1row", 1, 2000),
    _predict("lightgbm", "10k", 10_000, 1),
    _predict("forest", "1row", 1, 2000),
    _predict("forest", "10k", 10_000, 1),
    _predict("pipeline", "1row", 1, 2000, _mixed_rows),
    _predict("pipeline", "10k", 10_000, 5, _mixed_rows),
    _predict("tfidf", "1row", 1, 500, _texts, "texts.txt"),
    _predict("tfidf", "1k", 1000, 1, _texts, "texts.txt"),
)
