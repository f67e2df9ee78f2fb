"""Everyday workloads, raced against ONNX Runtime: `python -m benchmarks.field --help`."""
