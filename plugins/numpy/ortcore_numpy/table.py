"""The table that every kernel module registers with."""

from ortcore.plugin import KernelRegistry

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
PREVIEW = "ai.onnx.preview"
TRAINING = "ai.onnx.preview.training"

kernels = KernelRegistry(newest={"": 29, ML: 5, MICROSOFT: 1, PREVIEW: 1, TRAINING: 1})
register = kernels.register
