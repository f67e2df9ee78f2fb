"""Laying out 8-bit weights for `integer_matmul.by_weights`, so that no sum in 16 bits overflows."""

from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels.integer_matmul import Form, panel_columns
from ortcore_native.kernels.integer_rest import COLUMN_SHIFT, MAX_ROWS, ROW_SHIFT
from ortcore_native.kernels.integer_tiles import GROUP
from ortcore_native.language import I8, I16, I64, U8, U32, dot
from ortcore_native.runtime import memory
from ortcore_native.target import Target

# Bytes up to 255, times weights of one sign that add up to this, fit int16.
_LIMIT = 128
# A weight that is left out costs as much as so many in a panel: one by one, and by vectors.
_SCALAR_COST, _VECTOR_COST = 72, 7
# Transposing for those vectors costs as much as this share of the products, and so many more rows.
_TURNING_SHARE, _TURNING_ROWS = 0.05, 12
# For each length of a run, the time of a product, where one in int16 takes 1.
_RUN_COSTS = {4: 0.56, 2: 0.63, 1: 0.75}
# Weights are read in pieces of about this many, which fit a cache.
_PIECE = 2**17


class Packed(NamedTuple):
    panels: Array
    # For each group of columns, its first entry.
    starts: Array
    # The weights that are left out of the panels, as `integer_rest` reads them.
    entries: Array


def _signed(weights: Array, centre: int, step: int) -> Array:
    """Less `centre`, and padded to whole steps and groups."""
    rows, columns = weights.shape
    result = np.zeros((-(-rows // step) * step, -(-columns // GROUP) * GROUP), U8)
    np.subtract(weights.view(U8), np.uint8(centre), out=result[:rows, :columns])
    return result.view(I8)


def _in_runs(weights: Array, run: int) -> Array:
    """Axes 1 and 3 hold the weights whose products share a 16-bit sum."""
    return weights.reshape(-1, run, 2, 2, weights.shape[1])


def _overflows(weights: Array, run: int) -> Array:
    runs = _in_runs(weights.astype(I16), run)
    members = [runs[:, step, :, half] for step in range(run) for half in range(2)]
    # Twice the larger of the sums of the positive and of the negative weights.
    doubled: Array = sum(map(np.abs, members)) + np.abs(sum(members))
    return doubled > 2 * _LIMIT


def _take_rest(weights: Array, run: int) -> Array:
    """Zero the largest weights until no run overflows, and give those as entries."""
    step, pair, column = np.nonzero(_overflows(weights, run))
    offsets = [4 * part + half for part in range(run) for half in range(2)]
    rows = (4 * run * step + 2 * pair)[:, None] + offsets
    entries = [np.empty((0, 3), I64)]
    while len(rows):
        members = weights[rows, column[:, None]].astype(I16)
        totals = members.sum(1)
        is_over = abs(members).sum(1) + abs(totals) > 2 * _LIMIT
        largest = np.argmax(np.where(totals[:, None] < 0, -members, members), 1)
        row = rows[np.arange(len(rows)), largest][is_over]
        rows, column = rows[is_over], column[is_over]
        entries.append(np.stack([row, column, weights[row, column]], 1))
        weights[row, column] = 0
    return np.concatenate(entries)


def _rest_cost(density: float, inner: int, few_rows: float) -> float:
    by_vectors = _VECTOR_COST * density + _TURNING_SHARE + _TURNING_ROWS / inner
    one_by_one = _SCALAR_COST * density
    return few_rows * one_by_one + (1 - few_rows) * min(one_by_one, by_vectors)


def fastest_form(weights: Array, centre: int, target: Target, few_rows: float) -> Form:
    """Judged by a sample of the columns. Every form is exact for any weights.

    `few_rows` is the chance that the left operand has too few rows to fill vectors.
    """
    if not dot.sums_pairs(target) or len(weights) > MAX_ROWS:
        return Form(is_wide=not dot.sums_bytes(target))
    sample = weights[:, :: max(4 * weights.size // _PIECE, 1)]
    costs = {Form(is_wide=True): 1.0}
    for run, cost in _RUN_COSTS.items():
        form = Form(is_wide=False, run=run)
        # A longer step must not add padding.
        if -len(weights) % form.step < 8:
            rest = np.count_nonzero(_overflows(_signed(sample, centre, form.step), run))
            costs[form] = cost + _rest_cost(rest / sample.size, len(weights), few_rows)
    return min(costs, key=costs.__getitem__)


def packed(weights: Array, centre: int, form: Form, target: Target) -> Packed:
    """Each weight less `centre` must fit int8."""
    inner, columns = weights.shape
    depth, padded = -(-inner // form.step) * form.step, -(-columns // GROUP) * GROUP
    width = panel_columns(target)
    # A word holds the weights of one column that lie side by side.
    word = np.dtype(f"<u{form.depth}")
    panels = memory.aligned_empty([padded // width, depth // form.depth, width], word)
    entries, counts = [np.empty(0, U32)], np.zeros(padded // GROUP + 1, I64)
    step = max(_PIECE // depth // GROUP, 1) * GROUP
    for first in range(0, columns, step):
        piece = _signed(weights[:, first : first + step], centre, form.step)
        if dot.sums_pairs(target) and not form.is_wide:
            row, column, weight = _take_rest(piece, form.run).T
            listed = row << ROW_SHIFT | column % GROUP << COLUMN_SHIFT | weight & 255
            entries.append(np.sort(column // GROUP << 32 | listed).astype(U32))
            counts += np.bincount((first + column) // GROUP + 1, minlength=len(counts))
        parts = piece.view(U8).reshape(-1, form.depth, piece.shape[1])
        words = np.zeros_like(parts[:, 0], word)
        for part in range(form.depth):
            words |= parts[:, part].astype(word) << 8 * part
        in_panels = words.reshape(len(words), -1, width).swapaxes(0, 1)
        panels[first // width : (first + step) // width] = in_panels
    return Packed(panels, counts.cumsum(), np.concatenate(entries))
