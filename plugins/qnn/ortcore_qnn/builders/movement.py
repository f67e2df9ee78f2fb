"""Operators that rearrange elements by fixed rules."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported, axis_slices, pad_widths
from ortcore_qnn.builders.table import builder, integers, result_shape
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import INT, Operand, channels_last, constant

Pads = Sequence[tuple[int, int]]


@builder("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(net: Net, x: Operand, *sizes: Operand | None, node: ir.Node, **how: Any) -> Operand:
    shape = result_shape(node)
    # Before opset 13, shape inference skips an axis that is out of range.
    if "axes" in how and abs(len(shape) - x.rank) != len(how["axes"]) > 0:
        raise Unsupported("one of its axes is out of range or repeated")
    return net.reshape(x, shape)


@builder("Transpose")
def transpose(net: Net, x: Operand, *, perm: tuple[int, ...] = ()) -> Operand:
    if perm and sorted(perm) != list(range(x.rank)):
        raise Unsupported("perm is not a permutation of the axes")
    return x.transposed(*(perm or reversed(range(x.rank))))


@builder("Concat", since=4)
def concat(net: Net, *parts: Operand, axis: int) -> Operand:
    return a.concat(net, parts, axis)


@builder("Split", since=2)
def split(
    net: Net, x: Operand, *sizes: Operand, node: ir.Node, axis: int, **how: Any
) -> list[Operand]:
    shapes = [result_shape(node, position) for position in range(len(node.outputs))]
    cuts = list(itertools.accumulate(shape[axis] for shape in shapes[:-1]))
    if x.is_constant or not cuts or not all(shape[axis] for shape in shapes):
        edges = itertools.pairwise([0, *cuts, x.shape[axis]])
        return [a.sliced(net, x, {x.axis(axis): range(*pair)}) for pair in edges]
    results = [(shape, None) for shape in shapes]
    return net.op_with_results(
        "Split", [x], results, x.order, axis=x.position(axis), split_index=cuts
    )


@builder("Slice")
def slice_(net: Net, x: Operand, *given: Operand | None, **old: tuple[int, ...]) -> Operand:
    operands = itertools.zip_longest(("starts", "ends", "axes", "steps"), given)
    starts, ends, axes, steps = (integers(v, name, old.get(name)) for name, v in operands)
    slices = axis_slices(x.shape, starts, ends, axes or None, steps or None)
    return a.sliced(net, x, {axis: range(x.shape[axis])[part] for axis, part in slices.items()})


@builder("Tile", since=6)
def tile(net: Net, x: Operand, repeats: Operand) -> Operand:
    return a.tile(net, x, integers(repeats, "repeats"))


@builder("Expand")
def expand(net: Net, x: Operand, shape: Operand, *, node: ir.Node) -> Operand:
    return a.broadcast(net, x, result_shape(node))


@builder("Pad", since=2)
def pad(
    net: Net,
    x: Operand,
    given: Operand | None = None,
    fill: Operand | None = None,
    axes: Operand | None = None,
    *,
    mode: str,
    pads: tuple[int, ...] = (),
    value: float = 0.0,
) -> Operand:
    amounts = integers(given, "pads", pads)
    pairs = pad_widths(amounts, integers(axes, "axes"), x.rank)
    if min(amounts, default=0) < 0:
        if mode != "constant":
            raise Unsupported(f"QNN does not crop in {mode} mode")
        crops = enumerate(zip(x.shape, pairs))
        x = a.sliced(net, x, {i: range(max(-b, 0), n + min(e, 0)) for i, (n, (b, e)) in crops})
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if not np.any(pairs):
        return x
    if mode != "constant":
        return pad_from_inside(net, x, pairs, mode)
    if x.dtype == INT:
        raise Unsupported("QNN at times loses the fill of padded integers", "inexact")
    return pad_with(net, x, pairs, net.reshape(fill, ()) if fill and fill.size else value)


def pad_with(net: Net, x: Operand, pads: Pads, fill: Operand | float) -> Operand:
    """By index. The library misplaces its own padding, and concatenated zeros, beside others."""
    if not np.any(pads):
        return x
    sizes = [size if any(pair) else 1 for size, pair in zip(x.shape, pads)]
    inside = np.pad(np.ones(sizes, bool), pads)
    return a.select(net, constant(inside), pad_from_inside(net, x, pads, "edge"), fill)


def pad_from_inside(net: Net, x: Operand, pads: Pads, mode: Any) -> Operand:
    if mode not in ("reflect", "edge", "wrap") or not x.size:
        raise Unsupported(f"QNN does not pad this in {mode} mode")
    for axis, pair in enumerate(pads):
        if any(pair):
            x = a.take(net, x, np.pad(np.arange(x.shape[axis]), pair, mode).tolist(), axis)
    return x


@builder("DepthToSpace", "SpaceToDepth")
def blocks(net: Net, x: Operand, *, node: ir.Node, blocksize: int, mode: str = "DCR") -> Operand:
    params: dict[str, Any] = {"block_size": [blocksize] * 2, "mode": int(mode == "CRD")}
    return net.op(node.op_type, [x], result_shape(node), channels_last(4), **params)


@builder("Trilu")
def trilu(net: Net, x: Operand, k: Operand | None = None, *, upper: int) -> Operand:
    rows, columns = x.shape[-2:]
    diagonals = np.arange(columns) - np.arange(rows)[:, None]
    offset = constant(0) if k is None else net.reshape(k, ())
    if (data := offset.data) is not None:
        kept = constant(diagonals >= data if upper else diagonals <= data)
    else:
        kept = a.compare(net, "LessEqual" if upper else "GreaterEqual", offset, constant(diagonals))
    return a.select(net, kept, x, 0)
