"""The `.wgsl` files, and the code that completes them for given tensors and formulas."""
