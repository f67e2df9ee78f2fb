"""The attributes that convolutions and pools share, with defaults and `auto_pad` worked out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    # "same_upper" or "same_lower" where the padding depends on a dynamic size, else "explicit".
    mode: str = "explicit"

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)]

    def padded_by(self, totals: Sequence[int], *, upper: bool) -> "Window":
        """With each axis's total padding split evenly. If `upper`, an odd one goes after."""
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return replace(self, before=less if upper else more, after=more if upper else less)

    @classmethod
    def of(
        cls,
        lengths: Sequence[int | None],
        kernel: Sequence[int | None],
        auto_pad: str = "NOTSET",
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> "Window":
        """The window over spatial axes of these `lengths`. Bad attributes raise ValueError."""
        if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise ValueError(f"auto_pad {auto_pad!r} is unknown")
        count = len(lengths)
        sizes = [size or 0 for size in kernel]
        steps, gaps = list(strides or [1] * count), list(dilations or [1] * count)
        amounts = list(pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * count)
        if not count or {len(sizes), len(steps), len(gaps), len(amounts) / 2} != {count}:
            raise ValueError("the window's attributes do not match the input's rank")
        if min(*sizes, *steps, *gaps) < 1 or min(amounts) < 0:
            raise ValueError("the window's sizes must be known and positive")
        found = cls(sizes, steps, gaps, amounts[:count], amounts[count:])
        if not auto_pad.startswith("SAME"):
            return found
        totals = []
        for length, span, step in zip(lengths, found.spans, steps):
            if length is None and step > 1:
                return replace(found, mode=auto_pad.lower())
            totals.append(max(span - ((length or 0) % step or step), 0))
        return found.padded_by(totals, upper=auto_pad == "SAME_UPPER")
