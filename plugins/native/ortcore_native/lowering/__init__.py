"""From ONNX nodes to a table of kernel launches, in which every size is an expression."""
