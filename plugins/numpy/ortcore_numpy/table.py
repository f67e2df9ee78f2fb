"""The tables that kernels and operator definitions register with."""

from collections.abc import Callable
from typing import Any, TypeVar

from ortcore.plugin import KernelRegistry, Operator

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
PREVIEW = "ai.onnx.preview"
TRAINING = "ai.onnx.preview.training"

kernels = KernelRegistry(newest={"": 29, ML: 5, MICROSOFT: 1, PREVIEW: 1, TRAINING: 1})
register = kernels.register

OPERATORS: list[Operator] = []

Inference = TypeVar("Inference", bound=Callable[..., Any])


def defines(
    *op_types: str, domain: str = MICROSOFT, required: tuple[int, ...] = (0,), **details: Any
) -> Callable[[Inference], Inference]:
    """Decorate an operator's `infer`. `required` has its required inputs; see `Operator`."""

    def decorate(infer: Inference) -> Inference:
        OPERATORS.extend(Operator(domain, name, infer, required, **details) for name in op_types)
        return infer

    return decorate
