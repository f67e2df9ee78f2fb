"""Tree ensembles on the NumPy provider beside ONNX Runtime: `python -m benchmarks.forest`.

Each model has 100 trees (for each class, when boosted), is trained by scikit-learn and is exported
by skl2onnx. Both runtimes use their default number of threads.
"""

import argparse
import time

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import (
    GradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)

import ortcore

TRAINING_ROWS, FEATURES = 4000, 20
# The estimator, and its number of classes.
FORESTS = {
    "boosted, depth 3": (GradientBoostingClassifier(max_features=2), 2),
    "boosted, 3 classes": (GradientBoostingClassifier(max_features=2), 3),
    "forest, depth 8": (RandomForestClassifier(max_depth=8, max_features=2), 2),
    "forest, full depth": (RandomForestClassifier(max_features=2), 2),
    "forest, 10 classes": (RandomForestClassifier(max_features=2), 10),
    "regression, full depth": (RandomForestRegressor(max_features=2), 10),
}


def export(estimator, classes, rows):
    x, y = make_classification(
        TRAINING_ROWS + rows, FEATURES, n_informative=10, n_classes=classes, random_state=0
    )
    x = x.astype(np.float32)
    estimator.set_params(random_state=0).fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
    options = {"zipmap": False} if hasattr(estimator, "classes_") else None
    model = to_onnx(estimator, x[:1], options=options, target_opset=21)
    return model.SerializeToString(), {"X": x[TRAINING_ROWS:]}


def best_time(session, feed, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{'':24}{'ONNX Runtime':>14}{'NumPy':>12}{'ratio':>8}{'largest error':>16}")
    for label, (estimator, classes) in FORESTS.items():
        model, feed = export(estimator, classes, arguments.rows)
        peer = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        ours = ortcore.InferenceSession(model, providers=["NumPyExecutionProvider"])
        error = np.abs(peer.run(None, feed)[-1] - ours.run(None, feed)[-1]).max()
        theirs, mine = (best_time(session, feed, arguments.repeats) for session in (peer, ours))
        times = f"{theirs * 1e3:11.2f} ms{mine * 1e3:9.2f} ms"
        print(f"{label:24}{times}{mine / theirs:8.1f}{error:16.1e}")


if __name__ == "__main__":
    main()
