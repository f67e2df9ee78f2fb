"""Lowerings: functions from a node's tensors to kernel launches. Importing one registers it."""

from ortcore_native.operators import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    generators,
    logic,
    matmul,
    movement,
    powers,
    unary,
)
