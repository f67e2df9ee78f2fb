"""CUDA's side of the kit's tracing: generated kernels, launches, and plans that replay them."""
