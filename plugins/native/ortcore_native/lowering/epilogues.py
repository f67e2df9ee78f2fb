"""Choosing the routine that takes a kernel's tiles through an expression, to their target."""

from collections.abc import Sequence

from ortcore_native.kernels.code_epilogue import epilogue_of_codes
from ortcore_native.kernels.elementwise import Expression, epilogue, lanes_for
from ortcore_native.kernels.narrow_epilogue import narrow_epilogue
from ortcore_native.language import F32
from ortcore_native.lowering.mapping import walk_of
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.steps import Call, Steps
from ortcore_native.lowering.tensors import Lazy, View, merged_axes


def epilogue_for(
    p: Steps, x: Lazy, expression: Expression, inputs: Sequence[View], target: View
) -> Call | None:
    """For the tiles of `x`. None unless every operand steps as a matrix does."""
    views = [target, *(view.broadcast_to(target.shape) for view in inputs)]
    if x.is_image:
        views = [view.channels_to_end() for view in views]
    *leading, columns = views[0].shape
    if x.is_image and expression and columns == 1:  # A pass of its own has whole vectors of pixels.
        return None
    rows, row_strides = merged_axes(tuple(leading), *(view.strides[:-1] for view in views))
    steps = [1 if columns == 1 else view.strides[-1] for view in views]
    if len(rows) > 1 or steps[0] != 1 or not all(step in (0, 1) for step in steps):
        return None
    tensors = [(view, stride[0] if rows else 0) for view, stride in zip(views, row_strides)]
    walks = tuple(walk_of(step, 0) for step in steps[1:])
    choices = {"expression": expression, "walks": walks, "dtype": x.dtype}
    if any(v.dtype.kind in "iu" and v.dtype.itemsize <= 2 and s for v, s in zip(views, steps)):
        varies = tuple(stride != 0 for _, stride in tensors[1:])
        return Call(epilogue_of_codes, [tensors], {**choices, "varies": varies})
    lanes = lanes_for(p.target, expression, (x.dtype, *(view.dtype for view in inputs)))
    has_rest = isinstance(columns, int) and p.target.lanes < columns < 8 * lanes and columns % lanes
    if x.dtype == F32 and (x.is_image or has_rest):
        rowwise = [tensors[0], *((view, None if step == 0 else step) for view, step in tensors[1:])]
        return Call(narrow_epilogue, [rowwise], {**choices, "lanes": min(lanes, p.target.lanes)})
    return Call(epilogue, [tensors], {**choices, "lanes": lanes})


def epilogue_rows(call: Call) -> list[tuple[View, Dim]]:
    """The tensors that an epilogue takes row by row, each with its row stride."""
    if call.function not in (epilogue, narrow_epilogue, epilogue_of_codes):
        return []
    return [(view, step) for view, step in call.arguments[0] if step not in (None, 0)]


def every_nth_row(call: Call, first: int, n: int) -> Call:
    """An epilogue whose rows are every `n`th of this one's, from `first` on."""
    (tensors,) = call.arguments
    moved = [
        (view, None) if step is None else (view.restrided((), (), first * step), n * step)
        for view, step in tensors
    ]
    return call._replace(arguments=[moved])
