"""ONNX Runtime's Python inference API."""
