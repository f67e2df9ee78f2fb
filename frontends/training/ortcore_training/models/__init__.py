"""Building, writing and reading the training, eval and optimizer models."""
