"""Training: ONNX Runtime's `artifacts`, `api` and `onnxblock`, and the backward pass."""

import sys

from ortcore_training import api, artifacts, onnxblock
from ortcore_training.gradients.model import backward
from ortcore_training.gradients.table import Call, gradient_rule
from ortcore_training.gradients.tensor import Tensor

__all__ = ["Call", "Tensor", "api", "artifacts", "backward", "gradient_rule", "onnxblock"]

# So that `from ortcore.training.api import Module` works, as `os.path` does.
for _module in (api, artifacts, onnxblock, onnxblock.blocks, onnxblock.loss, onnxblock.optim):
    sys.modules[_module.__name__.replace("ortcore_training", __name__)] = _module
