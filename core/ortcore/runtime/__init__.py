"""From a plan to answers. Nothing here imports `onnx` or `onnx_ir`."""
