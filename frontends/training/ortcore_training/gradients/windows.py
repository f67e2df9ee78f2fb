"""The windows of a convolution or a pool: gathering them, and its adjoint, spreading them out."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ortcore.plugin import Unsupported, Window
from ortcore_training.gradients.tensor import Extent, Tensor, arange, at_least

_GEOMETRY = "auto_pad", "pads", "strides", "dilations"


def kernel_of(w: Tensor, given: Mapping[str, Any]) -> Sequence[int]:
    kernel = given.get("kernel_shape") or (w.dims or (0, 0, None))[2:]
    if None in kernel:
        raise Unsupported("the size of its kernel is unknown", "shape")
    return [size or 0 for size in kernel]


@dataclass(frozen=True)
class Windows:
    """Each sequence has an entry for each spatial axis."""

    window: Window
    image: Sequence[Extent]
    counts: Sequence[Extent]
    before: Sequence[Extent]
    # How far the last window reaches past the image. It is negative if pixels are left over.
    after: Sequence[Extent]

    @classmethod
    def sliding(
        cls, x: Tensor, counts: Sequence[Extent], kernel: Sequence[int], given: Mapping[str, Any]
    ) -> Self:
        """Those of a node with these attributes, which finds `counts` windows on `x`."""
        image = x.sizes()[2:]
        known = [size if isinstance(size, int) else None for size in image]
        window = Window.of(known, kernel, **{k: given[k] for k in _GEOMETRY if k in given})
        before: list[Extent] = list(window.before)
        after: list[Extent] = list(window.after)
        for axis, (size, count) in enumerate(zip(image, counts)):
            if window.mode == "explicit" and window.strides[axis] == 1:
                continue
            excess = (
                count * window.strides[axis] + (window.spans[axis] - window.strides[axis]) - size
            )
            if window.mode != "explicit":
                before[axis] = (at_least(excess, 0) + int(window.mode == "same_lower")) // 2
            after[axis] = excess - before[axis]
        return cls(window, image, counts, before, after)

    @classmethod
    def transposed(
        cls, x: Tensor, y: Tensor, kernel: Sequence[int], given: Mapping[str, Any]
    ) -> Self:
        """Those of a ConvTranspose from `x` to `y`, which lie on `y`."""
        counts, names = x.sizes()[2:], (*_GEOMETRY, "output_padding", "output_shape")
        known = [size if isinstance(size, int) else None for size in counts]
        if given.get("output_shape") and None in known:
            raise Unsupported("its output_shape needs an input of fixed size", "shape")
        window = Window.transposed(known, kernel, **{k: given[k] for k in names if k in given})
        return cls(window, y.sizes()[2:], counts, window.before, window.after)

    def along(self, axis: int, sizes: Sequence[Extent]) -> "Windows":
        """The windows of one axis alone. The other axes have these sizes, and keep them."""

        def only(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
            return [*others[:axis], values[axis], *others[axis + 1 :]]

        window, rank = self.window, len(sizes)
        ones, zeros = [1] * rank, [0] * rank
        strides, gaps = only(window.strides, ones), only(window.dilations, ones)
        return Windows(
            Window.of([None] * rank, only(window.kernel, ones), strides=strides, dilations=gaps),
            only(self.image, sizes),
            only(self.counts, sizes),
            only(self.before, zeros),
            only(self.after, zeros),
        )

    @property
    def steps(self) -> dict[str, Any]:
        """The attributes that a convolution over the same windows has, apart from its pads."""
        window = self.window
        steps = {"strides": window.strides, "dilations": window.dilations}
        return {"kernel_shape": window.kernel, **steps}

    def padded(self, x: Tensor) -> Tensor:
        """Exactly the pixels that the windows reach."""
        pads = [0, 0, *self.before, 0, 0, *self.after]
        return x.op("Pad", pads) if any(pads) else x

    def convolve(self, x: Tensor, w: Tensor, group: int = 1) -> Tensor:
        pads = [*self.before, *self.after]
        if all(isinstance(pad, int) and pad >= 0 for pad in pads):
            return x.op("Conv", w, group=group, pads=pads, **self.steps)
        return self.padded(x).op("Conv", w, group=group, **self.steps)

    def tap(self, pixels: Tensor, tap: Sequence[int]) -> Tensor:
        """What one tap sees of a padded image that has its channels last."""
        window = self.window
        starts = [offset * gap for offset, gap in zip(tap, window.dilations)]
        # The last tap ends with the image, and the others so many pixels sooner.
        ends = [start + 1 - span or 2**63 - 1 for start, span in zip(starts, window.spans)]
        return pixels.op("Slice", starts, ends, range(1, len(tap) + 1), window.strides)

    def pixels(self, x: Tensor) -> Tensor:
        return channels_last(self.padded(x))

    def patches(self, x: Tensor) -> Tensor:
        """[batch, windows, taps, channels]."""
        window, pixels = self.window, self.pixels(x)
        batch, *image, channels = pixels.sizes()
        shape = [batch, math.prod(self.counts), math.prod(window.kernel), channels]
        if set(window.kernel) == {1}:
            return self.tap(pixels, [0] * len(image)).reshape(shape)
        pitches = [math.prod(image[axis + 1 :]) for axis in range(len(image))]
        corners = _offsets(x, self.counts, [a * b for a, b in zip(window.strides, pitches)])
        taps = _offsets(x, window.kernel, [a * b for a, b in zip(window.dilations, pitches)])
        rows = pixels.reshape([batch, math.prod(image), channels])
        return rows.op("Gather", corners.unsqueeze(1) + taps, axis=1)

    def spread(self, dy: Tensor, w: Tensor, group: int) -> Tensor:
        """The adjoint of convolving with `w`."""
        window, rank = self.window, len(self.image)
        pads = [pad for pad in (*self.before, *self.after) if isinstance(pad, int)]
        if len(pads) < 2 * rank:
            spare = [stride - 1 for stride in window.strides]
            whole = dy.op("ConvTranspose", w, group=group, output_padding=spare, **self.steps)
            ends = [start + size for start, size in zip(self.before, self.image)]
            return whole.op("Slice", self.before, ends, range(2, rank + 2))
        opposite = [span - 1 - pad for span, pad in zip(window.spans * 2, pads)]
        if set(window.strides) == {1} and min(opposite) >= 0:
            # A convolution needs no room for every tap's share.
            return dy.op(
                "Conv", _mirrored(w, group, rank), group=group, pads=opposite, **self.steps
            )
        spare, cropped = [max(-pad, 0) for pad in pads[rank:]], [max(pad, 0) for pad in pads]
        given = {"group": group, "pads": cropped, "output_padding": spare}
        return dy.op("ConvTranspose", w, **given, **self.steps)


def channels_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.rank), 1)


def _offsets(like: Tensor, counts: Sequence[Extent], steps: Sequence[Extent]) -> Tensor:
    """The flat positions of a grid's points, in row-major order."""
    lines = [arange(like.graph, count) * step for count, step in zip(counts, steps)]
    grid = functools.reduce(lambda outer, line: outer.unsqueeze(-1) + line, lines)
    return grid.reshape([math.prod(counts)])


def _mirrored(w: Tensor, group: int, rank: int) -> Tensor:
    """The filters reversed, and with each group's inputs and outputs exchanged."""
    outputs, inputs, *kernel = w.sizes()
    if set(kernel) != {1}:
        w = w.op("Slice", [-1] * rank, [-(2**63)] * rank, range(2, rank + 2), [-1] * rank)
    if group == 1:
        return w.swap(0, 1)
    w = w.reshape([group, outputs // group, inputs, *kernel]).swap(1, 2)
    return w.reshape([inputs * group, outputs // group, *kernel])
