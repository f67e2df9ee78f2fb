"""The one generated kernel that computes a chain of elementwise expressions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore.plugin import (
    Array,
    Expression,
    SizeArray,
    Tensor,
    View,
    chain_of,
    common_factor,
    stored_or_self,
    wide,
)
from ortcore_cuda.kernels import C_TYPES, MAX_RANK, Source, kernel_axes, source

VECTOR_WIDTH = 4


def _code(root: Tensor) -> tuple[str, list[View], list[int]]:
    """C++ that defines `result`, with the views and the bits of the scalars that it reads."""
    views: list[View] = []
    steps: list[Expression] = []
    if not isinstance(root, np.ndarray | SizeArray):
        chain = chain_of(root)
        views, steps = chain.inputs, chain.steps
    names: dict[Tensor, str] = {view: f"widen(in{i}.at[lane])" for i, view in enumerate(views)}
    scalars: list[int] = []

    def spelled(tensor: Tensor) -> str:
        if not isinstance(tensor, np.ndarray | SizeArray):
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
    if _is_whole_packs(sizes[0]) and all(map(_moves_in_packs, views, strides)):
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
        "fault": fault() if "nonzero(" in code else 0,
        "items": math.prod(sizes),
        "rank": len(sizes),
        "sizes": sizes,
        "out_strides": strides[0],
        "strides": [s for steps in strides[1:] for s in (*steps, *[0] * MAX_RANK)[:MAX_RANK]],
    }


def _is_whole_packs(size: int) -> bool:
    return common_factor(size, VECTOR_WIDTH) == VECTOR_WIDTH


def _moves_in_packs(view: View, strides: list[int]) -> bool:
    if strides[0] == 0:
        return True
    is_aligned = view.alignment >= min(VECTOR_WIDTH * view.dtype.itemsize, 16)
    return strides[0] == 1 and is_aligned and all(map(_is_whole_packs, strides[1:]))


def _bits(scalar: Array | SizeArray) -> Any:
    if isinstance(scalar, SizeArray):
        return scalar.item()
    number = scalar.astype(wide(scalar.dtype)).reshape(())
    is_float = number.dtype.kind == "f"
    return int(number.view(f"i{number.itemsize}") if is_float else number.astype(np.int64))
