"""Providers whose numbers are off, in ways that `check` and `tune` must see."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ortcore.plugin import KernelProvider, ProviderOptions
from ortcore_numpy.provider import NumPyProvider


class Perturbing(KernelProvider):
    """NumPy's kernels, with each float32 result passed through `perturb`."""

    name = "FaultyExecutionProvider"
    kernels = NumPyProvider.kernels

    def bind(self, node):
        kernel = NumPyProvider(NumPyProvider.Options()).bind(node)
        if len(node.outputs) > 1 or node.outputs[0].dtype.numpy() != np.float32:
            return kernel
        return lambda *inputs: np.asarray(self.perturb(node, kernel(*inputs)), np.float32)


def scaling(factor, applies):
    def perturb(self, node, result):
        return result * factor if applies(node) else result

    return type("Scaling", (Perturbing,), {"perturb": perturb})


@dataclass(frozen=True, kw_only=True)
class RoundingOptions(ProviderOptions):
    coarse: bool = False
    fp32_nodes: tuple[str, ...] = ()
    int8_ops: tuple[str, ...] = ()
    int8_nodes: tuple[str, ...] = ()


class Rounding(Perturbing):
    """If `coarse`, it rounds to bfloat16, and node "product2" to float8."""

    Options = RoundingOptions

    @classmethod
    def tunings(cls):
        return [{"coarse": True}]

    def perturb(self, node, result):
        if not self.options.coarse or node.name in self.options.fp32_nodes:
            return result
        return result.astype(
            ml_dtypes.float8_e5m2 if node.name == "product2" else ml_dtypes.bfloat16
        )
