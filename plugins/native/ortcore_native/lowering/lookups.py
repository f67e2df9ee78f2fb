"""A long formula of one tensor of bytes has only 256 values, which a table can hold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ortcore_native.kernels import quantization
from ortcore_native.kernels.elementwise import Expression, instruction_count
from ortcore_native.language import I8, U8
from ortcore_native.lowering import sizes
from ortcore_native.lowering.mapping import launch_map
from ortcore_native.lowering.steps import Steps
from ortcore_native.lowering.tensors import Constant, Tensor, View

# A formula with more instructions than this is slower than its table.
_WORTHWHILE = 48
_TASK_BYTES = 2**13


def is_bytes(x: Tensor) -> bool:
    return x.dtype in (U8, I8)


class Table(NamedTuple):
    """The expression's inputs are `source` and the single `numbers`."""

    expression: Expression
    source: Tensor
    numbers: Sequence[Tensor]

    def is_worthwhile(self, p: Steps) -> bool:
        types = tuple(x.dtype for x in (self.source, *self.numbers))
        return instruction_count(p.target, self.expression, types) > _WORTHWHILE


def _is_dense(x: View, channels_last: bool) -> bool:
    return (x.channels_to_end() if channels_last else x).is_packed


def look_up(p: Steps, table: Table, target: View) -> None:
    """The table is filled on each call, by the kernel that would otherwise do all the work."""
    x, entries = p.view(table.source), p.new((256,), target.dtype)
    every_code = Constant.of(np.arange(256, dtype=U8).view(x.dtype))
    launch_map(p, table.expression, [*map(p.view, (every_code, *table.numbers))], entries, "")
    is_image = x.is_channels_last
    if not _is_dense(x, is_image):
        launch_map(p, (), [x], x := p.new(x.shape, x.dtype, channels_last=is_image), "")
    is_direct = _is_dense(target, is_image)
    y = target if is_direct else p.new(x.shape, target.dtype, channels_last=is_image)
    p.launch(
        quantization.look_up,
        *(replace(view, dtype=U8) for view in (x, entries, y)),
        x.size,
        _TASK_BYTES,
        tasks=sizes.ceil_div(x.size, _TASK_BYTES),
        work=4 * x.size,
    )
    if not is_direct:
        launch_map(p, (), [y], target, "")
    p.fused["formulas of codes that are looked up in a table"] += 1
