"""One function for each ONNX operator that the NPU can compute.

A builder takes the `Net` and the node's inputs as operands, with attributes as keywords. It
returns the results, or raises `Unsupported`.
"""

import importlib
import pkgutil

from ortcore_qnn.builders.table import BUILDERS

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["BUILDERS"]
