"""Operators that the standard dropped, and that old image models start with."""

from collections.abc import Sequence

import numpy as np

from ortcore_training.gradients.table import definition
from ortcore_training.gradients.tensor import Tensor


@definition("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@definition("ImageScaler")
def image_scaler(x: Tensor, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Tensor:
    return x * scale + x.graph.tensor(np.array(bias, np.float32)[:, None, None]).cast_like(x)
