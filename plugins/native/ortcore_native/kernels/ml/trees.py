"""Walking decision trees with no branch to mispredict. `forest.py` packs their tables.

Eight walks go in step: eight rows through one tree, or a row that is left over through eight trees.
Either way a row's votes are combined in the order of the trees.
"""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from ortcore_native.language import I64, Builder, DType, Pointer, Span, Value, minimum, where

GROUP = 8
VOTE_LANES = 4
# The key of a NaN that counts as less than every number. One that counts as more has all bits set.
LOW_NAN = 1
_STEPS_BETWEEN_CHECKS = 2

Aggregate: TypeAlias = Literal["SUM", "MIN", "MAX"]
# Gives one row's key for a node's `Field.COLUMN`.
Row: TypeAlias = Callable[[Value], Value]


class Field(enum.IntEnum):
    """A node's words. Those of two siblings alternate, so the second is one word after the first.

    A leaf is its own next node, and no key is above its threshold.
    """

    THRESHOLD, COLUMN, NEXT = 0, 2, 4
    # A leaf's weight, or its number if it has several.
    PAYLOAD = 6


PAIR_WORDS = 2 * len(Field)


class Tree(enum.IntEnum):
    # `STEPS` are taken before a walk first looks whether it has arrived.
    ROOT, STEPS, TARGET = range(3)


def key_of(x: Value, nan_key: Value) -> Value:
    """Unsigned integers in the order of the numbers. Both zeros have the same."""
    width = x.dtype.itemsize
    bits = (x + 0).bits_as(np.dtype(f"i{width}"))
    key = (bits ^ (bits >> 8 * width - 1 | -(1 << 8 * width - 1))).bits_as(nan_key.dtype)
    return where(x != x, nan_key, key)


def _combined(total: Value, vote: Value, aggregate: Aggregate) -> Value:
    """For a minimum or a maximum, NaN stands for no vote."""
    if aggregate == "SUM":
        return total + vote
    is_better = vote < total if aggregate == "MIN" else vote > total
    return where(is_better | (total != total), vote, total)


def _walk(
    k: Builder, nodes: Pointer, roots: Sequence[Value], rows: Sequence[Row], steps: Value
) -> list[Pointer]:
    """The payloads of the leaves that the walks reach."""
    places = [k.variable(root) for root in roots]

    def step() -> None:
        for place, key_at in zip(places, rows):
            node = nodes + place.value
            is_above = key_at(node[Field.COLUMN]) > node[Field.THRESHOLD]
            place.value = (node[Field.NEXT] + is_above.to(nodes.dtype)).to(I64)

    for _ in k.range(steps):
        step()
    with k.loop() as loop:
        thresholds = [(nodes + place.value)[Field.THRESHOLD] for place in places]
        loop.end_if(~functools.reduce(operator.and_, thresholds) == 0)
        for _ in k.range(_STEPS_BETWEEN_CHECKS):
            step()
    return [nodes + place.value + Field.PAYLOAD for place in places]


def ensemble(
    k: Builder,
    x: Pointer,
    shape: list[Value],
    nodes: Pointer,
    trees: tuple[Pointer, Value],
    columns: tuple[Pointer, Value],
    votes: tuple[Pointer, Pointer, Value] | None,
    base: Pointer,
    divisor: Value,
    y: Pointer,
    *,
    aggregate: Aggregate,
    stores_keys: bool,
) -> None:
    """A task takes its rows through one tree after another, so that each is read once.

    Its scratch memory holds `sums_stride` sums for each row, with room for any leaf's votes.
    If `stores_keys`, the rows' keys follow, by group, column and row. Otherwise each step of a walk
    makes the key that it needs.
    """
    rows, x_stride, targets, rows_per_task, sums_stride = shape
    (tree_table, tree_count), (column_table, column_count) = trees, columns
    real: DType = base.dtype
    sums = k.scratch(real)
    keys = (sums + rows_per_task * sums_stride).cast(nodes.dtype)

    def vote(row: Value, tree_target: Value, payload: Pointer) -> None:
        if votes is None:
            total = sums + tree_target + row * sums_stride
            total[0] = _combined(total[0], payload.cast(real)[0], aggregate)
            return
        firsts, weights, width = votes
        leaf = payload[0].to(I64)
        total = sums + (row * sums_stride + firsts[leaf])
        for start in k.range(0, width, VOTE_LANES):
            span = Span(start, VOTE_LANES)
            total[span] = _combined(total[span], (weights + leaf * width)[span], aggregate)

    def make_keys(first: Value, count: Value) -> None:
        for row in k.range(0, count, GROUP):
            starts = [x + (first + minimum(row + n, count - 1)) * x_stride for n in range(GROUP)]
            for column in k.range(column_count):
                feature, nan_key = column_table[2 * column], column_table[2 * column + 1]
                values = k.constant(0, real, GROUP)
                for lane, start in enumerate(starts):
                    values = values.with_lane(lane, start[feature].to(real))
                place = row * column_count + column * GROUP
                keys[Span(place, GROUP)] = key_of(values, nan_key.to(nodes.dtype))

    def row_at(first: Value, group: Value, lane: Value | int) -> Row:
        if stores_keys:
            return (keys + group * column_count + lane).__getitem__
        features = x + (first + group + lane) * x_stride

        def key_at(column: Value) -> Value:
            entry = column_table + 2 * (column // GROUP)
            return key_of(features[entry[0]].to(real), entry[1].to(nodes.dtype))

        return key_at

    def walk_rows(first: Value, count: Value) -> None:
        for number in k.range(where(count > 0, tree_count, 0)):
            root, steps, target = (tree_table[number * len(Tree) + field] for field in Tree)
            for row in k.range(0, count, GROUP):
                group = [row_at(first, row, lane) for lane in range(GROUP)]
                found = _walk(k, nodes, [root] * GROUP, group, steps)
                for lane, payload in enumerate(found):
                    vote(row + lane, target, payload)

    def walk_trees(row: Value, own_keys: Row) -> None:
        for first in k.range(0, tree_count, GROUP):
            numbers = [minimum(first + n, tree_count - 1) for n in range(GROUP)]
            entries = [tree_table + number * len(Tree) for number in numbers]
            roots = [entry[Tree.ROOT] for entry in entries]
            found = _walk(k, nodes, roots, [own_keys] * GROUP, entries[0][Tree.STEPS])
            for lane, payload in enumerate(found):
                payloads[lane] = payload[0]
            for tree in k.range(first, minimum(first + GROUP, tree_count)):
                vote(row, tree_table[tree * len(Tree) + Tree.TARGET], payloads + (tree - first))

    payloads = k.array(nodes.dtype, GROUP)
    for task in k.tasks():
        first = task * rows_per_task
        count = minimum(rows - first, rows_per_task)
        whole = count & -GROUP
        if stores_keys:
            make_keys(first, count)
        for place in k.range(count * sums_stride):
            sums[place] = 0 if aggregate == "SUM" else np.nan
        walk_rows(first, whole)
        for row in k.range(whole, count):
            walk_trees(row, row_at(first, whole, row - whole))
        for row in k.range(count):
            for target in k.range(targets):
                total = sums[row * sums_stride + target]
                total = total if aggregate == "SUM" else where(total != total, 0, total)
                y[(first + row) * targets + target] = total / divisor.to(real) + base[target]
