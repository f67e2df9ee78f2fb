"""The geometry of the windows that convolutions and pools slide over an image."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from ortcore.kit.shapes import InvalidOperand

Ints: TypeAlias = tuple[int, ...]

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """Each tuple has an entry for each spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    # "same_upper" or "same_lower" where the padding depends on a dynamic size, else "explicit".
    mode: str = "explicit"
    # The image's size, and the number of windows on it. Empty unless both are known.
    image: Ints = ()
    output: Ints = ()

    @classmethod
    def of(
        cls,
        lengths: Sequence[int | None],
        kernel: Sequence[int | None],
        auto_pad: str = "NOTSET",
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Self:
        """A node's attributes, checked and completed, for spatial axes of these `lengths`."""
        rank, auto_pad = len(lengths), auto_pad or "NOTSET"
        if auto_pad not in _AUTO_PADS:
            raise InvalidOperand(f"auto_pad must be one of {_AUTO_PADS}, not {auto_pad!r}")
        if not rank or len(kernel) != rank:
            raise InvalidOperand(f"a kernel of shape {list(kernel)} does not fit {rank} axes")
        pads = _per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
        window = cls(
            _per_axis("kernel_shape", [size or 0 for size in kernel], rank, 1),
            _per_axis("strides", strides, rank, 1),
            _per_axis("dilations", dilations, rank, 1),
            pads[:rank],
            pads[rank:],
        )
        if not auto_pad.startswith("SAME"):
            return window
        totals = []
        for length, span, step in zip(lengths, window.spans, window.strides):
            if length is None and step > 1:
                return replace(window, mode=auto_pad.lower())
            totals.append(max(span - ((length or 0) % step or step), 0))
        return window.padded_by(totals, upper=auto_pad == "SAME_UPPER")

    def over(self, image: Sequence[int], ceil_mode: int = 0) -> Self:
        """With the `image`, and the `output` that it gives."""
        output: list[int] = []
        for size, span, step, (before, after) in zip(image, self.spans, self.strides, self.pads):
            room = size + before + after - span
            count = (-(-room // step) if ceil_mode else room // step) + 1
            if ceil_mode and (count - 1) * step >= size + before:
                count -= 1  # That window would start in the padding.
            if count < 0 or (size and not count):
                raise InvalidOperand(
                    f"a window of size {span} does not fit spatial axis {len(output)}, "
                    f"which has size {size + before + after} with its padding"
                )
            output.append(count)
        return replace(self, image=tuple(image), output=tuple(output))

    @classmethod
    def transposed(
        cls,
        lengths: Sequence[int | None],
        kernel: Sequence[int | None],
        auto_pad: str = "NOTSET",
        output_padding: Sequence[int] | None = None,
        output_shape: Sequence[int] | None = None,
        **attributes: Sequence[int] | None,
    ) -> Self:
        """ConvTranspose's window, which slides over its result. `lengths` are its input's.

        `before` and `after` are cropped from what the windows cover. Negative amounts extend it.
        """
        window, rank = cls.of(lengths, kernel, auto_pad, **attributes), len(lengths)
        extra = _per_axis("output_padding", output_padding, rank, 0)
        # SAME's padding is the same for any length, so 1 can stand for one that is unknown.
        counts = tuple([1 if length is None else length for length in lengths])
        full = [size + more for size, more in zip(window.reach(counts), extra)]
        sizes = [size - sum(pair) for size, pair in zip(full, window.pads)]
        if output_shape:
            if None in lengths:
                raise InvalidOperand("output_shape needs an input of fixed size", "shape")
            # Some exporters put the batch and the channels in front.
            given = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
            sizes = list(_per_axis("output_shape", given, rank, 0))
        elif auto_pad.startswith("SAME"):
            sizes = [count * step for count, step in zip(counts, window.strides)]
        if output_shape or auto_pad.startswith("SAME"):
            totals = [whole - size for whole, size in zip(full, sizes)]
            # An output_shape beyond the full result extends only its end.
            totals = [max(total, 0) for total in totals] if output_shape else totals
            window = window.padded_by(totals, upper=auto_pad == "SAME_UPPER")
        after = [r - b - size for r, b, size in zip(window.reach(counts), window.before, sizes)]
        window = replace(window, after=tuple(after), mode="explicit")
        if None in lengths:
            return window
        if min(sizes) < 0:
            raise InvalidOperand(f"the pads exceed the result's size, {full}")
        return replace(window, image=tuple(sizes), output=counts)

    @functools.cached_property
    def spans(self) -> Ints:
        """The size of one window, with the gaps that dilation leaves."""
        return tuple([(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)])

    def reach(self, counts: Sequence[int]) -> Ints:
        """How much of the padded image so many windows cover."""
        axes = zip(counts, self.strides, self.spans)
        return tuple([(count - 1) * step + span for count, step, span in axes])

    @property
    def pads(self) -> list[tuple[int, int]]:
        return list(zip(self.before, self.after))

    def with_pads(self, pads: Sequence[tuple[int, int]]) -> Self:
        before, after = zip(*pads)
        return replace(self, before=before, after=after)

    def unpadded(self) -> Self:
        return self.with_pads([(0, 0)] * len(self.kernel))

    def padded_by(self, totals: Sequence[int], *, upper: bool) -> Self:
        """With each axis's total padding split evenly. If `upper`, an odd one goes after."""
        halves = [(total // 2, total - total // 2) for total in totals]
        return self.with_pads(halves if upper else [(more, less) for less, more in halves])

    def with_rank(self, rank: int) -> Self:
        """With leading axes of size 1, for a kernel that needs at least `rank` spatial axes."""
        ones, zeros = (1,) * (rank - len(self.kernel)), (0,) * (rank - len(self.kernel))
        steps = ones + self.kernel, ones + self.strides, ones + self.dilations
        sizes = (ones + self.image, ones + self.output) if self.image else ((), ())
        return type(self)(*steps, zeros + self.before, zeros + self.after, self.mode, *sizes)


def _per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> Ints:
    """A checked attribute with `count` entries, which default to the `least` allowed."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise InvalidOperand(f"{name} needs {count} values of at least {least}, not {list(values)}")
    return tuple(values)
