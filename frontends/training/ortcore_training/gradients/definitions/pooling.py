"""Pools over whole images."""

from ortcore_training.gradients.table import definition
from ortcore_training.gradients.tensor import Tensor


@definition("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@definition("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.op("ReduceMax", range(2, x.rank), noop_with_empty_axes=1)


@definition("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    if p == 2:
        return x.op("ReduceL2", range(2, x.rank), noop_with_empty_axes=1)
    return x.op("Abs").op("Pow", p).sum(range(2, x.rank)).op("Pow", 1 / p)
