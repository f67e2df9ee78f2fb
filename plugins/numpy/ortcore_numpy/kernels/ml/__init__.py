"""The ai.onnx.ml domain: classical models, and the preparation of their features."""
