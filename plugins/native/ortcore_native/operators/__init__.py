"""Lowerings: functions from a node's tensors to kernel launches. Importing one registers it."""

from ortcore_native.operators import arithmetic, matmul, movement  # noqa: F401
