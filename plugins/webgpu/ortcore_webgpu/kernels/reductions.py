"""Reductions over axes, and running totals along one."""

import functools
import math
from collections.abc import Collection

from ortcore.plugin import Tensor, View, extremes, wide
from ortcore_webgpu.kernels.rows import lanes_for
from ortcore_webgpu.planning.chains import kernel_axes, padded_axes
from ortcore_webgpu.planning.dispatches import THREADS, Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace
from ortcore_webgpu.shaders.formulas import Body, Term
from ortcore_webgpu.shaders.storage import KINDS, DType, wgsl_type

_FORMULAS = {
    "Sum": "{0} + {1}",
    "Product": "{0} * {1}",
    "Max": "maximum({0}, {1})",
    "Min": "minimum({0}, {1})",
}
# A longer run would leave a GPU idle, and would lose digits, so it is cut into parts.
_MAX_RUN = 256
# Where results lie side by side, at least so many neighbouring threads take different ones.
_COLUMNS = 32


def _identity(combine: str, dtype: DType) -> str:
    kind, is_extreme = KINDS[dtype], combine in ("Max", "Min")
    if kind == "f32" and is_extreme:
        return "minus_infinity()" if combine == "Max" else "infinity()"
    if kind == "bool":
        return "true" if combine in ("Product", "Min") else "false"
    number = extremes(dtype)[combine == "Min"] if is_extreme else int(combine == "Product")
    if wgsl_type(kind) == "Long":
        return f"long_of({number % 2**32}u, {number % 2**64 >> 32}u)"
    return f"{kind}({number})"


@functools.cache
def _definitions(combine: str, dtype: DType) -> tuple[str, ...]:
    """What reduce.wgsl and scan.wgsl ask of the host."""
    body, kind = Body(), KINDS[dtype]
    total = body.compute(_FORMULAS[combine], [Term("x", kind), Term("y", kind)], wide(dtype))
    finished = "divide_f32(total, f32(p.divisor))" if kind == "f32" else "total"
    return (
        f"alias Total = {wgsl_type(kind)};",
        f"fn identity() -> Total {{ return {_identity(combine, dtype)}; }}",
        f"fn finished(total: Total) -> Total {{ return {finished}; }}",
        body.function("combine(x: Total, y: Total)", total),
    )


def reduce(
    trace: Trace,
    x: Tensor,
    axes: tuple[int, ...],
    combine: str,
    *,
    is_mean: bool = False,
    dtype: DType | None = None,
) -> View:
    x = trace.view(x)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    out = trace.empty(shape, x.dtype if dtype is None else dtype)
    divisor = math.prod(x.shape[axis] for axis in axes) if is_mean else 1
    # Only along these is a piece of the result packed.
    leading = range(min(axes, default=x.ndim))[:1]
    for y, part in trace.pieces([out, x], leading):
        _launch(trace, y, part, axes, combine, divisor)
    return out


def _walk(x: View, axes: Collection[int]) -> list[tuple[int, ...]]:
    return kernel_axes([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])


def _launch(
    trace: Trace, out: View, x: View, axes: tuple[int, ...], combine: str, divisor: int
) -> None:
    kept = _walk(x, [axis for axis in range(x.ndim) if axis not in axes])
    folded = _walk(x, sorted(axes, key=lambda axis: -abs(x.strides[axis])))
    length, by_lane = math.prod(size for size, _ in folded), abs(folded[0][1]) == 1
    most = THREADS if by_lane else THREADS // lanes_for(out.size, 1, _COLUMNS)
    lanes = lanes_for(length, 4, most)
    parts = 1 if length <= lanes * _MAX_RUN else groups_for(length, lanes * _MAX_RUN)
    target = out if parts == 1 else trace.empty((out.size, parts), wide(x.dtype))
    parameters = {
        "kept": padded_axes(kept),
        "kept_rank": len(kept),
        "folded": padded_axes(folded),
        "rank": len(folded),
        "results": out.size,
        "length": length,
        "lanes": lanes,
        "by_lane": by_lane,
        "parts": parts,
        "divisor": divisor if parts == 1 else 1,
    }
    groups, code = groups_for(out.size, THREADS // lanes) * parts, _definitions(combine, x.dtype)
    trace.launch(Dispatch(("reduce",), groups, {"x": x}, {"out": target}, parameters, code))
    if parts > 1:
        _launch(trace, out, target, (1,), combine, divisor)


def scan(trace: Trace, out: View, x: View, combine: str, *, is_exclusive: bool) -> None:
    outer, length, inner = x.shape
    lanes = lanes_for(length, 16, THREADS)
    parameters = {
        "x_strides": x.strides,
        "out_strides": out.strides,
        "lines": outer * inner,
        "inner": inner,
        "length": length,
        "lanes": lanes,
        "exclusive": is_exclusive,
    }
    groups, code = groups_for(outer * inner, THREADS // lanes), _definitions(combine, x.dtype)
    trace.launch(Dispatch(("scan",), groups, {"x": x}, {"out": out}, parameters, code))
