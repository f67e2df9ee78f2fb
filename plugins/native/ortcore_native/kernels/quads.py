"""Reading rows as columns, four elements at a time."""

from collections.abc import Iterator, Sequence

from ortcore_native.language import Builder, Pointer, Value, concatenate, where


def transposed(quads: Sequence[Value]) -> list[Value]:
    """Four vectors with a lane for each row, from four elements of each."""
    a, b, c, d = (concatenate(quads[n::4]) for n in range(4))

    def mixed(x: Value, y: Value, pattern: Sequence[int]) -> Value:
        # Within each four lanes, where every CPU has a quick shuffle.
        starts = range(0, x.lanes, 4)
        return x.shuffle([s + n % 4 + n // 4 * x.lanes for s in starts for n in pattern], y)

    pairs = [(mixed(a, b, half), mixed(c, d, half)) for half in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(x, y, half) for x, y in pairs for half in ((0, 1, 4, 5), (2, 3, 6, 7))]


def columns(
    k: Builder, rows: Sequence[Pointer], count: Value, is_dense: Value | None = None
) -> Iterator[tuple[Value, list[Value]]]:
    """The rows' elements in order, as vectors with a lane for each row: four at a time, then one.

    Unless `is_dense`, each row has one element, which is repeated.
    """
    whole = count - count % 4
    whole = whole if is_dense is None else where(is_dense, whole, 0)
    for index in k.range(0, whole, 4):
        yield index, transposed([(row + index).load(4) for row in rows])
    for index in k.range(whole, count):
        place = index if is_dense is None else where(is_dense, index, 0)
        yield index, [packed([row[place] for row in rows])]


def packed(scalars: Sequence[Value]) -> Value:
    vector = scalars[0].splat(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = vector.with_lane(lane, scalar)
    return vector
