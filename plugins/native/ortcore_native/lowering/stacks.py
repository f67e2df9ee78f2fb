"""What a loop collects from each iteration, in a buffer that grows as it fills."""

from ortcore_native.language import DType
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim, Size
from ortcore_native.lowering.steps import Branch
from ortcore_native.lowering.tensors import Buffer, Shape, View, packed_strides

Moves = list[tuple[Size, Dim]]


class Stack:
    """Adds the steps that append `item`, at the end of the loop's body that `p` is lowering.

    Args:
        count: the iterations before this one.
        expected: how many there will be, or zero if that is not known.
        if_empty: an item's shape if there is none.
    """

    def __init__(self, p: Program, item: View, count: Size, expected: Dim, if_empty: Shape) -> None:
        start, self._dtype = p.block.start, item.dtype
        self.buffer, capacity = Buffer(0, sizes.variable(start)), sizes.variable(start)
        self._shape = _variables(item.shape, start)
        for size, earlier in zip(item.shape, self._shape):
            is_same = sizes.either(sizes.equal(count, 0), sizes.equal(size, earlier))
            p.require(is_same, "what it stacks changes its shape")
        is_full, wanted = sizes.equal(count, capacity), sizes.maximum(expected, 2 * count + 1)
        with p.branch() as grows:
            # The larger buffer takes the place of the old one, so the items wait elsewhere.
            old = _packed(self.buffer, item.dtype, (count * item.size,))
            p.copy(old, waiting := p.new(old.shape, item.dtype))
            larger = p.new((wanted * item.size,), item.dtype)
            p.copy(waiting, larger.sliced(0, 0, old.size))
        with p.branch() as stays:
            time = p.now()
        current = Buffer(0, sizes.variable(time), either=(larger.buffer,))
        grows.results.append((current.address, larger.address))
        stays.results.append((current.address, self.buffer.address))
        self.buffer.either = (larger.buffer,)
        p.block.steps.append(Branch(time, p.node, [larger.buffer], is_full, (grows, stays)))
        place = _packed(current, item.dtype, item.shape)
        p.copy(item, place.restrided(place.shape, place.strides, count * item.size))

        variables = self.buffer.address, capacity, *self._shape
        later = current.address, sizes.select(is_full, wanted, capacity), *item.shape
        p.block.results += _moves(variables, later)
        self.entry = _moves(variables, (0, 0, *if_empty))

    def finished(self, count: Dim, time: int) -> tuple[View, Moves]:
        """All the items, and how to set the variables that show them from `time` on."""
        buffer = Buffer(0, sizes.variable(time), either=(self.buffer,))
        shape = _variables(self._shape, time)
        moves = _moves((buffer.address, *shape), (self.buffer.address, *self._shape))
        return _packed(buffer, self._dtype, (count, *shape)), moves


def _variables(shape: Shape, time: int) -> Shape:
    return tuple(size if isinstance(size, int) else sizes.variable(time) for size in shape)


def _moves(targets: Shape, sources: Shape) -> Moves:
    pairs = zip(targets, sources, strict=True)
    return [(target, source) for target, source in pairs if isinstance(target, Size)]


def _packed(buffer: Buffer, dtype: DType, shape: Shape) -> View:
    return View(dtype, shape, buffer, packed_strides(shape))
