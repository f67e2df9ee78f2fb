"""A complete ortcore plugin. It computes float32 sums in float64, and rounds once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortcore.plugin import (
    Array,
    Claim,
    Context,
    KernelProvider,
    KernelRegistry,
    Provider,
    ProviderOptions,
    Refusal,
    dims,
    hookimpl,
)

FLOAT = [ir.DataType.FLOAT]
kernels = KernelRegistry(newest={"": 29})


@kernels.register("MatMul", types=FLOAT)
def matmul(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64), np.float32)


# Before version 13, Softmax meant something else; those nodes are refused with that reason.
@kernels.register("Softmax", since=13, types=FLOAT)
def softmax(x: Array, *, axis: int) -> Array:
    wide = x.astype(np.float64)
    powers = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    return (powers / powers.sum(axis, keepdims=True)).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class PreciseOptions(ProviderOptions):
    # Short sums lose little, so they may stay on a faster provider.
    min_terms: int = 0


class PreciseProvider(KernelProvider):
    name = "PreciseExecutionProvider"
    Options = PreciseOptions
    kernels = kernels
    fork_safe = True

    def claim(
        self, graph: ir.Graph, free: Sequence[ir.Node], context: Context
    ) -> Iterable[Claim | Refusal]:
        for answer in super().claim(graph, free, context):
            yield self._if_long_enough(answer) if isinstance(answer, Claim) else answer

    def _if_long_enough(self, claim: Claim) -> Claim | Refusal:
        (node,) = claim.nodes
        terms = (dims(node.inputs[0]) or [None])[-1]
        if node.op_type == "MatMul" and terms is not None and terms < self.options.min_terms:
            return Refusal(node, "shape", f"it sums {terms} terms, fewer than min_terms")
        return claim


@hookimpl
def ortcore_providers() -> Iterable[type[Provider]]:
    return [PreciseProvider]
