"""The operators of ai.onnx.ml, and those with which scikit-learn's pipelines count words.

Where ONNX Runtime and the specification differ, these follow what exporters rely on.
"""

from ortcore_native.operators.ml import distances, encoders, features, linear, svm, text, trees  # noqa: F401
