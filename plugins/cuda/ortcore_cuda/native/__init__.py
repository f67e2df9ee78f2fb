"""ctypes bindings for the NVIDIA libraries that CuPy does not wrap in the way we need."""
