"""Greedy non-maximum suppression of boxes."""

from ortcore_native.kernels.folds import greatest, least
from ortcore_native.kernels.ranking import Heap, sort_key
from ortcore_native.language import F32, I64, Builder, Pointer, Value, maximum, minimum


def _corners(box: Pointer, is_centred: bool) -> list[Value]:
    """The two low coordinates, and then the two high ones."""
    pairs = [(box[n], box[n + 2]) for n in (0, 1)]
    if is_centred:
        return [centre + side * half for half in (-0.5, 0.5) for centre, side in pairs]
    return [pick(a, b) for pick in (least, greatest) for a, b in pairs]


def _overlap(a: list[Value], b: list[Value]) -> Value:
    """Intersection over union."""
    height, width = (maximum(minimum(a[n + 2], b[n + 2]) - maximum(a[n], b[n]), 0) for n in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


def _candidates(
    k: Builder, heap: Heap, scores: Pointer, count: Value, bar: Pointer | None
) -> Value:
    """Heap the scores above the bar, and count them. All is inverted, so the best is the root."""
    size = k.variable(0)
    for box in k.range(count):
        with k.when(k.constant(0) == 0 if bar is None else scores[box] > bar[0]):
            heap.keys[size.value], heap.positions[size.value] = ~sort_key(scores[box], True), ~box
            size.value += 1
    parents = size.value // 2
    for built in k.range(parents):
        at = parents - 1 - built
        heap.sink(at, size.value, heap.keys[at], heap.positions[at])
    return size.value


def suppress(
    k: Builder,
    boxes: Pointer,
    scores: Pointer,
    thresholds: tuple[Pointer, Pointer | None],
    chosen: Pointer,
    counts: Pointer,
    shape: list[Value],
    *,
    is_centred: bool,
) -> None:
    """A task lists up to `limit` boxes for one class of one image.

    Scratch has two int64 for each box, and four float32 for each one that may be kept.
    """
    (classes, count, limit), (most_overlap, bar) = shape, thresholds
    heap = Heap(k, k.scratch(I64), k.scratch(I64) + count)
    rivals = [(k.scratch(I64) + 2 * count).cast(F32) + n * limit for n in range(4)]
    for task in k.tasks():
        size = k.variable(_candidates(k, heap, scores + task * count, count, bar))
        kept = k.variable(0)
        with k.loop() as loop:
            loop.end_if((size.value == 0) | (kept.value == limit))
            best = ~heap.positions[0]
            size.value -= 1
            heap.sink(k.constant(0), size.value, heap.keys[size.value], heap.positions[size.value])
            box = _corners(boxes + 4 * (task // classes * count + best), is_centred)
            is_clear = k.variable(best >= 0)
            for span in k.spans(kept.value, k.target.lanes):
                clashes = _overlap([side[span] for side in rivals], box) > most_overlap[0]
                is_clear.value &= ~span.masked(clashes, False).any()
            with k.when(is_clear.value):
                for side, coordinate in zip(rivals, box):
                    side[kept.value] = coordinate
                chosen[task * limit + kept.value] = best
                kept.value += 1
        counts[task] = kept.value


def count_chosen(k: Builder, counts: Pointer, lists: Value, overlap: Pointer, y: Pointer) -> None:
    """One task adds the lists' lengths. It runs even for no list, so it checks the threshold."""
    k.fail_if(~((overlap[0] >= 0) & (overlap[0] <= 1)))
    y[0] = 0
    for task in k.range(lists):
        y[0] += counts[task]


def list_chosen(
    k: Builder, chosen: Pointer, counts: Pointer, y: Pointer, lists: Value, shape: list[Value]
) -> None:
    """One task writes the image, the class and the number of each box that was kept."""
    (classes, _, limit), row = shape, k.variable(0)
    for task in k.range(lists):
        for at in k.range(counts[task]):
            for n, item in enumerate([task // classes, task % classes, chosen[task * limit + at]]):
                y[3 * row.value + n] = item
            row.value += 1
