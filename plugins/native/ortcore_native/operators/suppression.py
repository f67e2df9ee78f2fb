"""NonMaxSuppression."""

from ortcore_native.kernels import suppression as kernels
from ortcore_native.language import F32, I64
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOAT32, lowers
from ortcore_native.lowering.tensors import Constant, Tensor


@lowers("NonMaxSuppression", since=10, types=FLOAT32)
def non_max_suppression(
    p: Program,
    boxes: Tensor,
    scores: Tensor,
    max_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    if (boxes.rank, scores.rank) != (3, 3) or center_point_box not in (0, 1):
        raise ValueError("its inputs' ranks or its center_point_box are wrong")
    batch = p.same(boxes.shape[0], scores.shape[0], "its boxes and scores differ in their batch")
    count = p.same(boxes.shape[1], scores.shape[2], "there must be a score for each box")
    p.same(boxes.shape[2], 4, "a box must have four coordinates")
    (most,) = [0] if max_per_class is None else p.integers(p.reshape(max_per_class, ()))
    limit = sizes.minimum(sizes.maximum(most, 0), count)
    overlap = p.view(p.reshape(iou_threshold or Constant.of(0, F32), ()))
    bar = score_threshold and p.view(p.reshape(score_threshold, ()))
    operands = p.packed(boxes), p.packed(scores), (overlap, bar)
    lists, shape = batch * scores.shape[1], [scores.shape[1], count, limit]
    chosen, counts, total = (p.new(dims, I64) for dims in ([lists, limit], [lists], []))
    p.launch(
        kernels.suppress,
        *operands,
        chosen,
        counts,
        shape,
        tasks=lists,
        work=16 * scores.size,
        scratch=2 * count * I64.itemsize + 4 * limit * F32.itemsize,
        is_centred=bool(center_point_box),
    )
    fault = "its iou_threshold is not between 0 and 1"
    p.launch(kernels.count_chosen, counts, lists, overlap, total, tasks=1, work=lists, fault=fault)
    (rows,) = p.integers(total)
    y = p.new((sizes.sealed(rows, is_natural=True), 3), I64)
    p.launch(kernels.list_chosen, chosen, counts, y, lists, shape, tasks=1, work=8 * y.size)
    return y
