"""From ONNX nodes to a network of QNN operators that the library has validated."""
