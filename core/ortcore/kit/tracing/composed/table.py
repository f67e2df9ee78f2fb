"""The table of composed operators, and the kernels that some of them need."""

from abc import abstractmethod

import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.registry import KernelRegistry
from ortcore.kit.tracing.expressions import DType
from ortcore.kit.tracing.operators.table import traced_kernels
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View
from ortcore.kit.windows import Window

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)

composed_kernels = KernelRegistry(traced_kernels.newest)
register = composed_kernels.register


class ComposingTrace(Trace):
    """Its `multiply_matrices` and `convolve` take int32 too. The former may widen its result."""

    @abstractmethod
    def fold(self, columns: View, window: Window, dtype: DType) -> View:
        """Col2Im of a packed [batch, channels, taps * windows]."""

    @abstractmethod
    def resample(self, x: View, pixels: Array, weights: Array, dtype: DType) -> View:
        """Weighted sums along the middle of three axes. Both tables are [taps, new size]."""

    @abstractmethod
    def scan(self, out: View, x: View, combine: str, *, is_exclusive: bool) -> None:
        """A running "Sum" or "Product" along the middle of three axes, which may run backwards."""

    @abstractmethod
    def last_updates(self, places: View, count: int) -> View:
        """For each of `count` places, where it is last in a packed int32 vector, plus one, or 0."""


def positions_along(trace: Trace, axis: int, size: int, rank: int, dtype: DType = INT32) -> View:
    """0, 1, 2... in a form that broadcasts along that axis."""
    counted = trace.arange(np.zeros((), dtype), np.ones((), dtype), size)
    return counted.reshape((size, *[1] * (rank - 1 - axis)))
