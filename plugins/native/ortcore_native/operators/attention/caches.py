"""Key-value caches that an attention operator continues."""

from dataclasses import dataclass

import onnx_ir as ir

from ortcore.plugin import input_at
from ortcore_native.kernels.attention import cache as kernels
from ortcore_native.kernels.attention.definition import BLOCK
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.tensors import Tensor, View
from ortcore_native.operators.attention.heads import check_shape, dense, for_every_batch, strided

AXIS = 2


@dataclass
class Cache:
    """Each batch of `present` has `past` up to its start, then `added` rows, then zeros.

    Attention copies the past, unless it is there already, as it reads it.
    """

    past: View
    present: View
    starts: View
    last_start: Dim
    added: Dim
    is_owed: Dim
    # Whether any batch may have rows to zero.
    has_gaps: Dim

    def carry_over(self, p: Program, *, copies: Dim) -> None:
        """Zero the gaps, and copy the past if attention will not."""
        batch, heads, length, size = self.present.shape
        copies = sizes.sealed(copies * self.is_owed)
        if (is_needed := sizes.either(copies, self.has_gaps)) == 0:
            return
        p.launch(
            kernels.carry_over,
            strided(self.past),
            strided(self.present),
            [heads, length, size],
            strided(self.starts),
            copies,
            self.added,
            sizes.select(self.is_owed, 0, self.past.shape[AXIS]),
            tasks=sizes.sealed(batch * heads) * sizes.ceil_div(length, BLOCK) * is_needed,
            work=self.present.size * self.present.dtype.itemsize,
        )


def checked_past(p: Program, name: str, past: Tensor, new: View) -> View:
    batch, heads, _, size = new.shape
    check_shape(p, name, past, batch, heads, None, size)
    if past.dtype != new.dtype:
        raise ValueError(f"{name} is of type {past.dtype}, and must be of {new.dtype}")
    return dense(p, past)


def concatenated(p: Program, name: str, past: Tensor, new: View) -> Cache:
    """The cache that has all of `past`, and then `new`."""
    old = checked_past(p, name, past, new)
    (batch, heads, added, size), start = new.shape, old.shape[AXIS]
    present = p.grown(old, (batch, heads, start + added, size), AXIS)
    p.copy(new, present.sliced(AXIS, start, added))
    is_owed = 1 - p.in_place(old, present)
    return Cache(old, present, for_every_batch(p, start), start, added, is_owed, 0)


def both_concatenated(
    p: Program, past_key: Tensor | None, past_value: Tensor | None, k: View, v: View
) -> list[Cache]:
    """The keys' cache and the values', or neither."""
    if past_key is None and past_value is None:
        return []
    if past_key is None or past_value is None:
        raise ValueError("past_key and past_value must be given together")
    caches = [
        concatenated(p, "past_key", past_key, k),
        concatenated(p, "past_value", past_value, v),
    ]
    p.same(past_key.shape[AXIS], past_value.shape[AXIS], "its two caches differ in length")
    return caches


def is_read_only_here(node: ir.Node, position: int) -> bool:
    """Whether nothing else could see that input being overwritten."""
    past = input_at(node, position)
    if past is None or not past.is_graph_input() or past.is_graph_output():
        return False
    return sum(use.node.op_type != "Shape" for use in past.uses()) == 1
