"""Seeded random operands."""

import numpy as np


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, *shape):
        return np.asarray(self.random.uniform(-2, 2, shape))

    def positive(self, *shape):
        return np.asarray(self.random.uniform(0.5, 2, shape))

    def sizes(self, count, least=2):
        return self.random.integers(least, least + 3, count).tolist()

    def indices(self, size, *shape):
        """Some are negative, and some repeat."""
        return self.random.integers(-size, size, shape)

    def flags(self, *shape):
        return self.random.random(shape) < 0.6


def ints(*values):
    return np.array(values, np.int64)
