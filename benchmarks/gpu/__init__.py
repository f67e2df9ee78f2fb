"""The checks and benchmarks that need an NVIDIA GPU: `python -m benchmarks.gpu`."""
