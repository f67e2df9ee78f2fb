"""Matrix multiplication: in tiles, or for a few rows by a kernel that only streams the weights."""

from dataclasses import replace

from ortcore.plugin import Tensor, View, wide
from ortcore_webgpu.planning.dispatches import Dispatch, groups_for
from ortcore_webgpu.planning.trace import Trace
from ortcore_webgpu.shaders.storage import KINDS

_FEW_ROWS, _MANY_COLUMNS = 4, 4096


def _by_depth(along_depth: int, across: int) -> bool:
    """Whether an operand's neighbours in memory lie along the depth."""
    return abs(along_depth) < abs(across)


def tiled(
    out: View,
    left: View,
    right: View,
    *,
    is_large: bool = False,
    alpha: float = 1.0,
    bias: View | None = None,
) -> Dispatch:
    """Each is a matrix with two batch axes. Another file may replace the right operand.

    A large tile loads each operand half as often, which pays where loading takes arithmetic.
    """
    *batch, rows, columns = out.shape
    side = 16 if is_large else 8
    return Dispatch(
        ("matrices", "tiled"),
        batch[0] * batch[1] * groups_for(rows, 4 * side) * groups_for(columns, 4 * side),
        {"left": left, "right": right, "bias": bias},
        {"out": out},
        {
            "left_strides": left.strides,
            "right_strides": right.strides,
            "out_strides": out.strides,
            "inner_batch": batch[1],
            "rows": rows,
            "columns": columns,
            "depth": left.shape[3],
            "left_by_depth": _by_depth(left.strides[3], left.strides[2]),
            "right_by_depth": columns == 1 or _by_depth(*right.strides[2:]),
            "alpha": float(alpha),
        },
        (f"alias Sum = {KINDS[out.dtype]};",),
        {"SIDE": side},
        emits=True,
    )


def for_its_rows(dispatch: Dispatch) -> Dispatch:
    """A tiled multiplication, or the skinny one for the same operands if that suits it."""
    out, given = dispatch.writes["out"], dispatch.parameters
    assert out is not None
    # Neighbouring threads read neighbours, along the depth or along a row. Narrow groups are more.
    lines = 4 if given["right_by_depth"] or given["columns"] < _MANY_COLUMNS else 16
    skinny = tuple("skinny" if name == "tiled" else name for name in dispatch.files)
    dispatch = replace(dispatch, parameters={**given, "lines": lines}, other_files=skinny)
    if given["rows"] > _FEW_ROWS:
        return dispatch
    groups = out.shape[0] * out.shape[1] * given["rows"] * groups_for(given["columns"], 4 * lines)
    return replace(dispatch, files=skinny, other_files=dispatch.files, groups=groups)


def multiply_matrices(
    trace: Trace, out: View, left: View, right: View, alpha: float, bias: Tensor | None
) -> bool:
    (count, rows, depth), columns = left.shape, right.shape[2]
    if not out.size:
        return False
    out = out.reshape(count, rows, columns)
    if not trace.fits(right[:1, ...]) and depth > 1 and not _by_depth(*right.strides[1:]):
        _by_halves_of_depth(trace, out, left, right, alpha)
        return False
    row = None if bias is None else trace.packed(bias).reshape(columns)
    # All four are cut as views of one shape: the batch, the rows, the depth and the columns.
    shape = count, rows, depth, columns
    spread = (
        replace(out, shape=(count, rows, 1, columns), strides=(*out.strides[:2], 0, 1)),
        replace(left, shape=(*shape[:3], columns), strides=(*left.strides, 0)),
        replace(right, shape=shape, strides=(right.strides[0], 0, *right.strides[1:])),
        row and row.broadcast_to((count, rows, 1, columns)),
    )
    for y, a, b, c in trace.pieces(spread, (0, 1, 3)):
        y, a, b = _matrices(y, 1, 3), _matrices(a, 1, 2), _matrices(b, 2, 3)
        trace.launch(for_its_rows(tiled(y, a, b, alpha=alpha, bias=c)))
    return bias is not None


def _matrices(view: View, *axes: int) -> View:
    """The matrices along two of its axes, behind an axis of size 1 and the batch."""
    shape, strides = ([each[axis] for axis in (0, *axes)] for each in (view.shape, view.strides))
    return replace(view, shape=(1, *shape), strides=(0, *strides))


def _by_halves_of_depth(trace: Trace, out: View, left: View, right: View, alpha: float) -> None:
    """For weights that no binding holds, and whose columns each run through all of them."""
    middle, halves = int(left.shape[2]) // 2, []
    for half in (slice(middle), slice(middle, None)):
        halves.append(trace.empty(out.shape, wide(out.dtype)))
        multiply_matrices(trace, halves[-1], left[:, :, half], right[:, half], alpha, None)
    trace.write(out, trace.apply("{0} + {1}", *halves))
