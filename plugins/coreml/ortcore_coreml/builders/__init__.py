"""One module of builders for each family of operators. Importing them fills the registry."""

from ortcore_coreml.builders import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    indexing,
    logic,
    matmul,
    movement,
    normalization,
    pooling,
    reductions,
    sampling,
    sizes,
    slicing,
    unary,
)
from ortcore_coreml.builders.table import BUILDERS

__all__ = ["BUILDERS"]
