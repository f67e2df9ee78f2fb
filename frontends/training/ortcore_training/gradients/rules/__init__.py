"""The rules. Importing a module puts its rules in the table."""

from ortcore_training.gradients.rules import (  # noqa: F401
    activations,
    arithmetic,
    indexing,
    losses,
    movement,
    normalization,
    products,
    reductions,
)
