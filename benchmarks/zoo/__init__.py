"""Models that nothing was tuned on, timed beside ONNX Runtime."""
