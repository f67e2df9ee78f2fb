"""Rotary position embedding."""

from typing import Any

from ortcore_native.kernels.attention.definition import Heads
from ortcore_native.language import Builder, Pointer, Span, Value


def _rotate_halves(
    k: Builder, x: Pointer, y: Pointer, cos: Pointer, sin: Pointer, half: Value
) -> None:
    for span in k.spans(half, k.target.lanes):
        first, second, c, s = x[span], (x + half)[span], cos[span], sin[span]
        y[span], (y + half)[span] = c * first - s * second, s * first + c * second


def _rotate_pairs(
    k: Builder, x: Pointer, y: Pointer, cos: Pointer, sin: Pointer, half: Value
) -> None:
    lanes = k.target.lanes
    for span in k.spans(half, lanes):
        both = Span(2 * span.start, 2 * lanes, None if span.present is None else 2 * span.present)
        pairs, c, s = x[both], cos[span], sin[span]
        first, second = (pairs.shuffle(range(n, 2 * lanes, 2)) for n in (0, 1))
        order = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
        y[both] = (c * first - s * second).shuffle(order, s * first + c * second)


def rotate(
    k: Builder,
    source: list[Any],
    target: list[Any],
    shape: list[Value],
    starts: tuple[Pointer, Value],
    angles: list[Any] | None,
    *,
    is_interleaved: bool,
) -> None:
    """Copy each token's heads to `target`, from its batch's start on. A task is one token.

    `angles`, if any, turn them on the way. They are the tables of cosines and of sines, the tables'
    width, and the positions with their strides. A token's row in the tables is its position, plus
    `step` for each token before it.
    """
    x, y = Heads(*source), Heads(*target)
    heads, length, size = shape
    for task in k.tasks():
        batch, token = task // length, task % length
        start, turned = starts[0][batch * starts[1]], k.constant(0)
        for head in k.range(heads):
            old, new = x.at(batch, head, token), y.at(batch, head, start + token)
            if angles is not None:
                cos, sin, width, half, positions, batch_stride, token_stride, step = angles
                row = positions[batch * batch_stride + token * token_stride] + token * step
                turn = _rotate_pairs if is_interleaved else _rotate_halves
                turn(k, old, new, cos + row * width, sin + row * width, half)
                turned = 2 * half
            for span in k.spans(size - turned, k.target.lanes):
                (new + turned)[span] = (old + turned)[span]


def count_by(k: Builder, result: Pointer, count: Value, step: Value) -> None:
    for index in k.range(count):
        result[index] = index * step
