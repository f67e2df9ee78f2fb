"""Python's operators for the tensors of a program under construction."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

_Tensor = TypeVar("_Tensor", bound="TensorAlgebra")


def _operator(op_type: str) -> Callable[[_Tensor, Any], _Tensor]:
    return lambda self, other: self.combine(op_type, other)


class TensorAlgebra:
    """A base class that turns `a + b` into `a.combine("Add", b)`. `==` stays identity."""

    def combine(self, op_type: str, other: Any) -> Self:
        """Add ONNX's elementwise `op_type` to the program. `other` may be a plain number."""
        raise NotImplementedError

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")
    __or__ = _operator("Or")

    def __neg__(self) -> Self:
        return self.combine("Mul", -1)
