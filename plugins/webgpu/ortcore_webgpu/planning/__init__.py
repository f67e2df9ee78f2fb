"""WebGPU's side of the kit's tracing: dispatches, their bindings, and plans that encode them."""
