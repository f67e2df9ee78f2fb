"""Finding each element of a tensor among fixed keys."""

from collections.abc import Iterator, Sequence

from ortcore_native.kernels.ml.hashing import find_number, find_string, hashed
from ortcore_native.language import I64, U8, Builder, Pointer, Value, minimum, where

TASK_ITEMS = 512


def items(k: Builder, count: Value, per_task: int | Value = TASK_ITEMS) -> Iterator[Value]:
    """This thread's share of `count` items, where each task is `per_task` of them."""
    first, last = k.task_range
    return k.range(first * per_task, minimum(last * per_task, count))


def string_at(strings: Sequence[Pointer], code: Value) -> tuple[Pointer, Value]:
    """The bytes of a string, which a zero follows, and their number. See `string_bytes`."""
    fed_data, fed_bounds, constant_data, constant_bounds = (p.address for p in strings)
    is_fed = code >= 0
    data = Pointer.at(where(is_fed, fed_data, constant_data), U8)
    bounds = Pointer.at(where(is_fed, fed_bounds, constant_bounds), I64) + where(
        is_fed, code, ~code
    )
    return data + bounds[0] + 1, bounds[1] - bounds[0] - 1


def translate(
    k: Builder,
    x: Pointer,
    count: Value,
    strings: list[Pointer] | None,
    table: list[Pointer],
    choices: Pointer,
    y: Pointer,
    *,
    must_find: bool,
) -> None:
    """`choices` has the result for an element that is not found, then that for each key."""
    for item in items(k, count):
        if strings is None:
            position = find_number(k, table[0], x[item])
        else:
            text, length = string_at(strings, x[item])
            state = k.variable(0)
            for at in k.range(length):
                state.value = hashed(state.value, text[at])
            position = find_string(k, table, text, length, state.value)
        if must_find:
            k.fail_if(position < 0)
        y[item] = choices[position + 1]
