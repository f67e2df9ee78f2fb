"""The rules. Importing a module puts its rules in the table."""

from ortcore_training.gradients.rules import (  # noqa: F401
    activations,
    arithmetic,
    bodies,
    convolution,
    fourier,
    indexing,
    losses,
    movement,
    normalization,
    pooling,
    products,
    quantized,
    reductions,
    resizing,
)
