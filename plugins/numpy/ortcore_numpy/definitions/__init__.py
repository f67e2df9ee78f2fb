"""Definitions of the operators that ONNX Runtime has and the standard does not.

Each gives its outputs' types and shapes, and raises ValueError for a malformed node so that no
vendor's library is handed one. Those in `classical` correct the standard's inference instead.
"""

from ortcore_numpy.definitions import (  # noqa: F401
    attention,
    classical,
    dense,
    derivatives,
    legacy,
    quantized,
)
from ortcore_numpy.table import OPERATORS

__all__ = ["OPERATORS"]
