"""Reshaping, reordering, joining and splitting."""

from collections.abc import Sequence

import onnx_ir as ir
from numpy import uint32

from ortcore_coreml.builders.table import builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.shapes import Size
from ortcore_coreml.mil.tensor import INT, Tensor, op, ops


@builder("Reshape", since=5)
def reshape(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    """MIL counts a 0 from the right and ONNX from the left, so none is passed on."""
    sizes = shapes.entries_of(target)
    refuse_if(allowzero and 0 in sizes, "Core ML has no empty tensors")
    if not allowzero:
        sizes[: x.rank] = [_or_copied(size, x, axis) for axis, size in enumerate(sizes[: x.rank])]
    refuse_if(0 in sizes, "its target copies an axis that the input lacks")
    return shapes.reshape(x, sizes)


def _or_copied(size: Size, x: Tensor, axis: int) -> Size:
    if isinstance(size, int):
        return size or shapes.size_of(x, axis)
    if size.bounds[0] > 0:
        return size
    return size + size.equals(0).to(INT) * shapes.size_of(x, axis)


@builder("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    refuse_if(abs(axis) > x.rank, f"axis {axis} is outside rank {x.rank}")
    sizes = shapes.sizes_of(x)
    return shapes.reshape(x, [shapes.product(sizes[:axis]), shapes.product(sizes[axis:])])


@builder("Squeeze")
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = {*map(x.axis, given.settings("its axes") if given else axes)}
    refuse_if(given and not chosen, "runtimes differ on an empty list of axes")
    refuse_if(any(x.shape[axis] not in (1, None) for axis in chosen), "an axis is longer than 1")
    return shapes.squeeze(x, chosen or [axis for axis in range(x.rank) if x.fixed(axis) == 1])


@builder("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = given.settings("its axes") if given else axes
    if x.entries and not x.rank and list(chosen) in ([0], [-1]):
        return shapes.vector(x.entries)
    return shapes.unsqueeze(x, shapes.new_axes(x, chosen))


@builder("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return shapes.transpose(x, perm or range(x.rank)[::-1])


@builder("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    kept = [part for part in parts if 0 not in part.shape] or parts
    if all(shapes.is_short(part) and part.source is None for part in kept):
        return shapes.vector([entry for part in kept for entry in shapes.entries_of(part)])
    return shapes.concat(kept, kept[0].axis(axis))


@builder("Split", since=2)
def split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    n_outputs: int,
    axis: int,
    num_outputs: int | None = None,
    split: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    sizes = given.settings("the sizes of its parts") if given else list(split)
    if not sizes:
        length = x.fixed(x.axis(axis))
        most = -(-length // n_outputs)
        refuse_if(length % n_outputs and not num_outputs, "its parts would not be equal")
        sizes = [*[most] * (n_outputs - 1), length - most * (n_outputs - 1)]
    refuse_if(min(sizes) < 1, "Core ML has no empty tensors")
    return tuple(ops("split", x=x, split_sizes=sizes, axis=axis)) if len(sizes) > 1 else (x,)


@builder("DepthToSpace", "SpaceToDepth")
def move_blocks(x: Tensor, *, node: ir.Node, blocksize: int, mode: str = "DCR") -> Tensor:
    refuse_if(x.rank != 4 or mode not in ("DCR", "CRD"), "it is not an image in a known order")
    if blocksize == 1:
        return x
    refuse_if(not x.is_float, "Core ML moves only floats between depth and space")
    if node.op_type == "DepthToSpace":
        refuse_if(x.fixed(1) % blocksize**2, "its blocks do not divide its channels")
        if mode == "DCR":
            return op("depth_to_space", x=x, block_size=blocksize)
        return op("pixel_shuffle", x=x, upscale_factor=blocksize)
    refuse_if(x.fixed(2) % blocksize or x.fixed(3) % blocksize, "its blocks do not fit its image")
    if mode == "DCR":
        return op("space_to_depth", x=x, block_size=blocksize)
    return op("pixel_unshuffle", x=x, downscale_factor=uint32(blocksize))
