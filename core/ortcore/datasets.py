"""Small models with the names, inputs and outputs of those in ONNX Runtime's documentation."""

import functools
import tempfile
from pathlib import Path

import onnx

# Iris flowers go to the species with the nearest mean sepal length and width.
_IRIS = """
    <ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1], producer_name: "ortcore">
    logreg_iris (float[3, 2] float_input)
        => (int64[3] label, seq(map(int64, float[])) probabilities) {
        label, scores = ai.onnx.ml.LinearClassifier <
            classlabels_ints = [0, 1, 2],
            coefficients = [25.03, 17.14, 29.68, 13.85, 32.94, 14.87],
            intercepts = [-92.03, -107.27, -130.62],
            post_transform = "SOFTMAX"
        > (float_input)
        probabilities = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]> (scores)
    }"""
_MUL = """
    <ir_version: 8, opset_import: ["": 17], producer_name: "ortcore">
    mul_1 (float[3, 2] X) => (float[3, 2] Y) <float[3, 2] W = {1, 2, 3, 4, 5, 6}> {
        Y = Mul(X, W)
    }"""
_SIGMOID = """
    <ir_version: 8, opset_import: ["": 17], producer_name: "ortcore">
    sigmoid (float[3, 4, 5] x) => (float[3, 4, 5] y) { y = Sigmoid(x) }"""
_EXAMPLES = {"logreg_iris.onnx": _IRIS, "mul_1.onnx": _MUL, "sigmoid.onnx": _SIGMOID}


def get_example(name: str) -> str:
    """The path of an example model, which lasts until this process ends."""
    if name not in _EXAMPLES:
        raise FileNotFoundError(f"Unable to find example {name!r}: there are {list(_EXAMPLES)}.")
    return str(Path(_folder().name, name))


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="ortcore-examples-")
    for name, text in _EXAMPLES.items():
        onnx.save(onnx.parser.parse_model(text), Path(folder.name, name))
    return folder
