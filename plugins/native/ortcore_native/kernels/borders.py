"""Filling a tensor's borders from its own interior, for the modes of Pad."""

from ortcore_native.language import Builder, Pointer, Value, maximum, minimum, where


def _wrapped(index: Value, period: Value) -> Value:
    rest = index % period
    return where(rest < 0, rest + period, rest)


def _source_index(index: Value, length: Value, mode: str) -> Value:
    last = length - 1
    if mode == "edge":
        return minimum(maximum(index, 0), last)
    if mode == "wrap":
        return _wrapped(index, length)
    phase = _wrapped(index, maximum(2 * last, 1))
    return minimum(phase, 2 * last - phase)


def extend(
    k: Builder,
    y: Pointer,
    shape: list[Value],
    interior: list[Value],
    per_task: Value,
    *,
    mode: str,
    lanes: int,
) -> None:
    """Along the middle axis of three, on which the interior has a start and a positive length."""
    (outer, total, inner), (start, length) = shape, interior
    for task in k.tasks():
        for place in k.range(total - length):
            position = where(place < start, place, place + length)
            source = start + _source_index(position - start, length, mode)
            for matrix in k.range(task * per_task, minimum((task + 1) * per_task, outer)):
                rows = y + matrix * total * inner
                for span in k.spans(inner, lanes):
                    (rows + position * inner)[span] = (rows + source * inner)[span]
