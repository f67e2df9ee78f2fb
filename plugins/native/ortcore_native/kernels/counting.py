"""Arithmetic progressions of integers."""

from ortcore_native.language import Builder, Pointer, Value, minimum

TASK_ELEMENTS = 4096


def count_up(k: Builder, target: Pointer, start: Value, step: Value, count: Value) -> None:
    first, last = (task * TASK_ELEMENTS for task in k.task_range)
    lanes = k.target.vector_bytes // 8
    offsets = k.constant(range(lanes)) * step
    for span in k.spans(minimum(last, count) - first, lanes):
        (target + first)[span] = (offsets + (start + (first + span.start) * step)).to(target.dtype)
