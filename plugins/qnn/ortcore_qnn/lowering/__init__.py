"""From ONNX nodes to a graph of QNN operators that the library has validated."""
