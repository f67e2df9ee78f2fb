"""Operators written in simpler ones. Importing a module puts its definitions in the table."""

from ortcore_training.gradients.definitions import (  # noqa: F401
    attention,
    decoding,
    fused,
    fused_attention,
    fused_normalization,
    legacy,
    losses,
    normalization,
    pooling,
    quantized,
    recurrent,
    sampling,
)
