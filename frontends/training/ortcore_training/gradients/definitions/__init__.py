"""Operators written in simpler ones. Importing a module puts its definitions in the table."""

from ortcore_training.gradients.definitions import losses, normalization  # noqa: F401
