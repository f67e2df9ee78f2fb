"""Elementwise results that are not computed until needed, and the one kernel that then does it."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Array, Declined
from ortcore_cuda.kernels import C_TYPES, MAX_RANK, DType, Source, source, wide
from ortcore_cuda.planning.views import Ints, View, merged_axes

VECTOR_WIDTH = 4


@dataclass(eq=False)
class Expression:
    """`formula` is C++ with {0}, {1}... for the operands, each in its wide type.

    It may name `W`, the wide type of the result, and `a.fault`. An operand that is a NumPy array
    has one element, and is passed as an argument of the kernel.
    """

    formula: str
    operands: tuple["Tensor", ...]
    dtype: DType
    shape: Ints
    # Set once it has been computed, so that later readers load it.
    stored: View | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


# What operators take and return. A NumPy array is a constant or the result of shape arithmetic.
Tensor: TypeAlias = Array | View | Expression


def settled(tensor: Tensor) -> Tensor:
    return (tensor.stored or tensor) if isinstance(tensor, Expression) else tensor


class Chain:
    """An expression as statements over distinct inputs and scalars."""

    def __init__(self, root: Tensor) -> None:
        self.inputs: list[View] = []
        self.scalars: list[int] = []
        self.statements: list[str] = []
        self._names: dict[View | Expression, str] = {}
        self._result = self._visit(root)

    def _visit(self, tensor: Tensor) -> str:
        tensor = settled(tensor)
        kind = C_TYPES[wide(tensor.dtype)]
        if isinstance(tensor, np.ndarray):
            self.scalars.append(_bits(tensor))
            return f"from_bits<{kind}>(a.scalars[{len(self.scalars) - 1}])"
        if tensor not in self._names:
            if isinstance(tensor, View):
                self._names[tensor] = f"widen(in{len(self.inputs)}.at[lane])"
                self.inputs.append(tensor)
            else:
                value = tensor.formula.format(*map(self._visit, tensor.operands))
                name = self._names[tensor] = f"v{len(self.statements)}"
                self.statements.append(
                    f"{kind} {name}; {{ using W [[maybe_unused]] = {kind}; "
                    f"{name} = rounded<{C_TYPES[tensor.dtype]}>({value}); }}"
                )
        return self._names[tensor]

    @property
    def can_fault(self) -> bool:
        return any("a.fault" in statement for statement in self.statements)

    def kernel(self, target: View) -> tuple[Source, dict[str, Any]]:
        """The kernel that writes the result into `target`, and its arguments but for `fault`."""
        # Walking in the target's own order makes its writes coalesce.
        order = sorted(range(target.ndim), key=lambda axis: -target.strides[axis])
        views = [v.broadcast_to(target.shape).transpose(order) for v in (target, *self.inputs)]
        sizes, strides = merged_axes(views[0].shape, *(view.strides for view in views))
        if len(sizes) > MAX_RANK:
            raise Declined(f"the kernels take at most {MAX_RANK} axes that do not merge")
        width = 1
        if sizes[0] % VECTOR_WIDTH == 0 and all(map(_moves_in_packs, views, strides)):
            width = VECTOR_WIDTH
            sizes[0] //= width
            for steps in strides:
                steps[0] *= width
        count = max(len(self.inputs), 1)
        loads = (
            f"const auto in{i} = read<{C_TYPES[view.dtype]}>(a, {i}, offsets[{i}]);"
            for i, view in enumerate(self.inputs)
        )
        kernel = source(
            "elementwise",
            Out=target.dtype,
            WIDTH=width,
            INPUTS=count,
            STRIDES=count * MAX_RANK,
            SCALARS=max(len(self.scalars), 1),
            LOADS=" ".join(loads),
            FORMULA=" ".join([*self.statements, f"const auto result = {self._result};"]),
        )
        return kernel, {
            "out": target,
            "inputs": self.inputs,
            "scalars": self.scalars,
            "items": math.prod(sizes),
            "rank": len(sizes),
            "sizes": sizes,
            "out_strides": strides[0],
            "strides": [s for steps in strides[1:] for s in (*steps, *[0] * MAX_RANK)[:MAX_RANK]],
        }


def _moves_in_packs(view: View, strides: list[int]) -> bool:
    if strides[0] == 0:
        return True
    is_aligned = view.alignment >= min(VECTOR_WIDTH * view.dtype.itemsize, 16)
    return strides[0] == 1 and is_aligned and not any(s % VECTOR_WIDTH for s in strides[1:])


def _bits(scalar: Array) -> int:
    number = scalar.astype(wide(scalar.dtype)).reshape(())
    is_float = number.dtype.kind == "f"
    return int(number.view(f"i{number.itemsize}") if is_float else number.astype(np.int64))
