"""Counts of words, which stay sparse through the weighting and the product that follow them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_native import functions
from ortcore_native.kernels.ml import sparse as kernels
from ortcore_native.language import F32
from ortcore_native.lowering import sizes
from ortcore_native.lowering.formulas import Formula
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.tensors import Constant, Lazy, Tensor, View
from ortcore_native.operators.arithmetic import add, multiply
from ortcore_native.runtime import memory

# Below this, a value that a document has 2**31 times still has a finite square.
_LARGEST_FACTOR = 2.0**30
_ENTRY_WORK = 8


@dataclass(eq=False)
class Sparse(Lazy):
    """A float32 matrix as `kernels/ml/sparse.py` has it."""

    # Starts, ends, columns and values.
    parts: list[View]
    # No value is more than this times a count. It is NaN if a value may be negative or NaN.
    factor: float

    def launch(
        self, p: Program, kernel: Callable[..., None], *arguments: Any, work: Any, **choices: Any
    ) -> None:
        rows = self.shape[0]
        tasks = sizes.ceil_div(rows, kernels.TASK_ROWS)
        p.launch(kernel, rows, self.parts, *arguments, tasks=tasks, work=work, **choices)

    def write(self, p: Any, target: View) -> None:
        dense = target if target.is_packed else p.new(self.shape, F32)
        self.launch(p, kernels.densify, self.shape[1], dense, work=self.size * F32.itemsize)
        if dense is not target:
            p.copy(dense, target)

    def mapped(
        self,
        p: Program,
        kernel: Callable[..., None],
        factor: float,
        *arguments: Any,
        **choices: Hashable,
    ) -> "Sparse":
        """With the same entries, whose values `kernel` gives."""
        values = p.new(self.parts[-1].shape, F32)
        self.launch(p, kernel, *arguments, values, work=values.size * _ENTRY_WORK, **choices)
        return replace(self, node=p.node, parts=[*self.parts[:-1], values], factor=factor)


def largest_factor(weights: Array) -> float:
    """NaN unless all have a positive sign, which leaves zeros as they are."""
    return np.nan if np.signbit(weights).any() else float(weights.max(initial=0))


def _with_constant(x: Tensor, function: Callable[..., Any]) -> tuple[Tensor, Array] | None:
    """The operands, if `x` is `function` of a tensor of its shape and a constant row."""
    if isinstance(x, Formula) and x.stored is None and x.function is function:
        for a, b in (x.operands, x.operands[::-1]):
            if b.constant is not None and a.shape == x.shape and b.shape[:-1] in ((), (1,)):
                return a, b.constant
    return None


def _deferred(x: Tensor) -> tuple[Callable[[Program], Sparse], float] | None:
    """How to compute `x` as a sparse matrix of moderate values, and its `factor`."""
    if isinstance(x, Sparse):
        return (lambda p: x, x.factor) if x.factor <= _LARGEST_FACTOR else None
    if (scaled := _with_constant(x, multiply)) and (source := _deferred(scaled[0])):
        make, factor = source[0], source[1] * largest_factor(scaled[1])
        row = Constant.of(np.broadcast_to(scaled[1].ravel(), x.shape[1:]))  # type: ignore[arg-type]
        if factor <= _LARGEST_FACTOR:
            return lambda p: make(p).mapped(p, kernels.scale, factor, p.view(row)), factor
    # scikit-learn's sublinear counts.
    is_log = isinstance(x, Formula) and x.function is functions.log
    shifted = _with_constant(x.operands[0], add) if is_log else None  # type: ignore[attr-defined]
    if shifted and (shifted[1] == 1).all() and (source := _deferred(shifted[0])):
        make, factor = source
        return lambda p: make(p).mapped(p, kernels.log_of_successor, factor), factor
    return None


def is_sparse(x: Tensor) -> bool:
    return _deferred(x) is not None


def sparse_form(p: Program, x: Tensor) -> Sparse | None:
    """`x`, if it is sparse and its values are finite and not negative."""
    found = _deferred(x)
    return found[0](p) if found else None


def sparse_product(p: Program, a: Tensor, matrix: Array) -> Tensor | None:
    """None unless `a` is sparse, and its zeros times the constant matrix add nothing."""
    if not is_sparse(a) or not np.isfinite(matrix).all():
        return None
    sparse, width = sparse_form(p, a), matrix.shape[1]
    assert sparse
    result = p.new((a.shape[0], width), F32)
    sparse.launch(
        p,
        kernels.multiply,
        p.weights([matrix], "rows", F32, lambda: memory.contiguous(matrix)),
        width,
        result,
        work=sparse.parts[-1].size * (_ENTRY_WORK + width),
        lanes=p.target.lanes * (4 if width >= 4 * p.target.lanes else 1),
    )
    p.fused["matrix multiplications of sparse word counts"] += 1
    return result
