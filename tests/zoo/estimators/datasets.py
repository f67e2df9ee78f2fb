"""Seeded data for the estimators. Every number is exact in float32."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris

CLASSES, FEATURES = 3, 6
TRAIN, TEST = slice(150), slice(-150, None)


@dataclass(frozen=True)
class Dataset:
    x: np.ndarray | pd.DataFrame
    y: np.ndarray


def _datasets():
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=300)
    x = rng.normal(size=(CLASSES, FEATURES))[labels] + rng.normal(size=(300, FEATURES))
    values = 1 + np.abs(5 + x @ rng.normal(size=FEATURES) + np.sin(2 * x[:, 0]))
    counts = rng.poisson(rng.uniform(0.3, 4, (CLASSES, FEATURES))[labels]).clip(max=5)
    unscaled = x * [1e-3, 1, 1e4, 30, 1e-2, 1e6] + [0, 5, 3e4, -100, 0.1, 0]
    gaps = np.where(rng.random(x.shape) < 0.15, np.nan, x)

    words = np.array(["red", "green", "blue", "Cat", "dog", "the", "a", "naïve", "café", "sat"])
    topics = rng.dirichlet(np.ones(len(words)), CLASSES)[labels]
    documents = [" ".join(rng.choice(words, rng.integers(1, 12), p=p)) + "." for p in topics]
    columns = {"age": gaps[:, 0], "income": unscaled[:, 2]}
    frame = pd.DataFrame(columns, dtype="f").assign(
        colour=words[counts[:, 0]], children=counts[:, 1]
    )
    iris, order = load_iris(), rng.permutation(150)

    x, unscaled, gaps = x.astype("f"), unscaled.astype("f"), gaps.astype("f")
    return {
        "iris": Dataset(iris.data[order].astype("f"), iris.target[order]),
        "classes": Dataset(x, labels),
        "binary": Dataset(x, np.where(labels == 0, 7, -2)),
        "named": Dataset(x, np.array(["low", "middle", "très"])[labels]),
        "multilabel": Dataset(x, (x[:, :CLASSES] > x[:, CLASSES:]).astype(np.int64)),
        "values": Dataset(x, values),
        "targets": Dataset(x, x[:, :CLASSES] * values[:, None]),
        "doubles": Dataset(x.astype(float), values),
        "unscaled": Dataset(unscaled, labels),
        "unscaled-values": Dataset(unscaled, values * 1e5),
        # Like years or coordinates: subtracting the mean must come before anything else.
        "offset": Dataset(x + np.float32([2e3, 1e4, -5e4, 300, 1e5, 0]), labels),
        "gaps": Dataset(gaps, labels),
        "gaps-values": Dataset(gaps, values),
        "counts": Dataset(counts.astype("f"), labels),
        "integers": Dataset(counts, labels),
        "words": Dataset(words[counts].astype(object), labels),
        "documents": Dataset(np.array(documents, object), labels),
        "frame": Dataset(frame, labels),
    }


DATASETS = _datasets()
