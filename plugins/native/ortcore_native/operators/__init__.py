"""Lowerings: functions from a node's tensors to kernel launches. Importing one registers it."""

from ortcore_native.operators import (  # noqa: F401
    activations,
    arithmetic,
    arranging,
    casts,
    einsum,
    embedding,
    gathering,
    generators,
    logic,
    losses,
    matmul,
    movement,
    normalization,
    padding,
    powers,
    ranking,
    reductions,
    scattering,
    softmax,
    unary,
)
