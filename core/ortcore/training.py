"""Training. Names load at first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortcore_training.gradients.model import backward as backward
    from ortcore_training.gradients.table import Call as Call
    from ortcore_training.gradients.table import gradient_rule as gradient_rule
    from ortcore_training.gradients.tensor import Tensor as Tensor

_HOMES = {
    "Call": "gradients.table",
    "Tensor": "gradients.tensor",
    "backward": "gradients.model",
    "gradient_rule": "gradients.table",
}
if not TYPE_CHECKING:
    __all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"ortcore_training.{_HOMES[name]}"), name)
