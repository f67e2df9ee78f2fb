"""Training: the backward pass, and ONNX Runtime's training API on top of it."""
