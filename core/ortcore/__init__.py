"""ortcore: a Python runtime for ONNX models, with hardware plugins."""
