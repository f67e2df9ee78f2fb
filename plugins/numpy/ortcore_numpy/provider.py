"""The provider: a kernel table, run with floating-point warnings off."""

from ortcore.plugin import KernelProvider
from ortcore_numpy.kernels import kernels


class NumPyProvider(KernelProvider):
    name = "NumPyExecutionProvider"
    last_resort = True
    kernels = kernels
