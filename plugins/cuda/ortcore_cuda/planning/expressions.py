"""Elementwise results that are not computed until needed, and the one kernel that then does it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Array, Chain, View
from ortcore_cuda.kernels import C_TYPES, MAX_RANK, DType, Ints, Source, kernel_axes, source, wide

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


def stored_or_self(tensor: Tensor) -> Tensor:
    """The view of an expression that has been computed. Any other tensor is unchanged."""
    return (tensor.stored or tensor) if isinstance(tensor, Expression) else tensor


def chain_of(tensor: View | Expression) -> Chain[Any]:
    """The views that computing `tensor` loads, and the expressions that it evaluates."""

    def operands(term: View | Expression) -> list[Tensor] | None:
        if isinstance(term, View):
            return None
        return [stored_or_self(x) for x in term.operands if not isinstance(x, np.ndarray)]

    return Chain(stored_or_self(tensor), operands)


def _code(root: Tensor) -> tuple[str, list[View], list[int]]:
    """C++ that defines `result`, with the views and the bits of the scalars that it reads."""
    views: list[View] = []
    steps: list[Expression] = []
    if not isinstance(root, np.ndarray):
        chain = chain_of(root)
        views, steps = chain.inputs, chain.steps
    names: dict[Tensor, str] = {view: f"widen(in{i}.at[lane])" for i, view in enumerate(views)}
    scalars: list[int] = []

    def spelled(tensor: Tensor) -> str:
        if not isinstance(tensor, np.ndarray):
            return names[stored_or_self(tensor)]
        scalars.append(_bits(tensor))
        return f"from_bits<{C_TYPES[wide(tensor.dtype)]}>(a.scalars[{len(scalars) - 1}])"

    statements = []
    for i, step in enumerate(steps):
        kind, value = C_TYPES[wide(step.dtype)], step.formula.format(*map(spelled, step.operands))
        names[step] = f"v{i}"
        statements.append(
            f"{kind} v{i}; {{ using W [[maybe_unused]] = {kind}; "
            f"v{i} = rounded<{C_TYPES[step.dtype]}>({value}); }}"
        )
    return " ".join([*statements, f"const auto result = {spelled(root)};"]), views, scalars


def chain_kernel(
    root: Tensor, target: View, fault: Callable[[], int]
) -> tuple[Source, dict[str, Any]]:
    """The kernel that writes `root` into `target`, and its arguments. See `Trace.fault`."""
    code, inputs, scalars = _code(root)
    # Walking in the target's own order makes its writes coalesce.
    order = sorted(range(target.ndim), key=lambda axis: -target.strides[axis])
    views = [view.broadcast_to(target.shape).transpose(order) for view in (target, *inputs)]
    sizes, strides = kernel_axes(views[0].shape, *(view.strides for view in views))
    width = 1
    if sizes[0] % VECTOR_WIDTH == 0 and all(map(_moves_in_packs, views, strides)):
        width = VECTOR_WIDTH
        sizes[0] //= width
        for steps in strides:
            steps[0] *= width
    count = max(len(inputs), 1)
    loads = (
        f"const auto in{i} = read<{C_TYPES[view.dtype]}>(a, {i}, offsets[{i}]);"
        for i, view in enumerate(inputs)
    )
    kernel = source(
        "elementwise",
        Out=target.dtype,
        WIDTH=width,
        INPUTS=count,
        STRIDES=count * MAX_RANK,
        SCALARS=max(len(scalars), 1),
        LOADS=" ".join(loads),
        FORMULA=code,
    )
    return kernel, {
        "out": target,
        "inputs": inputs,
        "scalars": scalars,
        "fault": fault() if "a.fault" in code else 0,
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
