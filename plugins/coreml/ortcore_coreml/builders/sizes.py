"""Reading shapes, and making tensors from them."""

import numpy as np

from ortcore.plugin import Array
from ortcore_coreml.builders.table import builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import Dynamic, Tensor, op


@builder("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return shapes.vector(shapes.sizes_of(x, range(x.rank)[start:end]))


@builder("Size")
def size(x: Tensor) -> Tensor:
    return shapes.scalar(shapes.product(shapes.sizes_of(x)))


@builder("ConstantOfShape")
def constant_of_shape(sizes: Tensor, *, value: Array | None = None) -> Tensor:
    refuse_if(value is not None and value.size != 1, "its value is not one element")
    filler = Tensor(np.float32(0) if value is None else value.reshape(()))
    if sizes.shape == (0,):
        return filler
    sizes.fixed(0)
    return op("fill", shape=sizes, value=filler).within(*filler.bounds)


@builder("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (shapes.reshape(operand, []) for operand in (start, limit, delta))
    refuse_if(delta.data == 0, "its step is zero")
    if start.is_float and (start.data != 0 or delta.data != 1):
        raise Dynamic("rounding decides where a range of floats ends, so its bounds must be known")
    return shapes.covering(op("range_1d", start=start, end=limit, step=delta), [start, limit])


@builder("Expand")
def expand(x: Tensor, sizes: Tensor) -> Tensor:
    return shapes.expand(x, shapes.entries_of(sizes))


@builder("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return op("tile", x=x, reps=repeats) if x.rank else x
