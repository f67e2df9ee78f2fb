"""The partitions as a picture: one lane for each provider and host, in the order that they run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ortcore.frontend import PartitionEntry, operator_counts
from ortcore_cli.page.markup import Markup, tag

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
_WIDTH, _NARROWEST, _GAP, _BAND_GAP = 1100, 7, 4, 14
_CHARACTER_WIDTH = 7


class _Box(NamedTuple):
    band: int
    x: float
    width: float


def lane_of(part: PartitionEntry) -> str:
    return f"{part.provider} ({part.device})" + (f" on {part.host}" if part.host != "local" else "")


def lane_colours(parts: Sequence[PartitionEntry]) -> dict[str, str]:
    lanes = dict.fromkeys(map(lane_of, parts))
    return {lane: _COLOURS[number % len(_COLOURS)] for number, lane in enumerate(lanes)}


def picture(parts: Sequence[PartitionEntry], sizes: Sequence[float]) -> Markup:
    """A box's width follows its size. A long plan wraps into bands, as text does into lines."""
    colours = lane_colours(parts)
    boxes = list(_boxes(sizes))
    bands = boxes[-1].band + 1 if boxes else 0
    lane_height = 34 if bands <= 3 else 12
    band_height = len(colours) * (lane_height + _GAP) + _BAND_GAP
    rows = {lane: number * (lane_height + _GAP) for number, lane in enumerate(colours)}
    tops = [box.band * band_height + rows[lane_of(part)] for box, part in zip(boxes, parts)]

    stripes = (
        tag("rect", class_="lane", x=0, y=band * band_height + y, width=_WIDTH, height=lane_height)
        for band in range(bands)
        for y in rows.values()
    )
    shapes = (
        _shape(number, part, box, top, lane_height, colours)
        for number, (part, box, top) in enumerate(zip(parts, boxes, tops), 1)
    )
    links = tag("path", class_="link", d=" ".join(_links(boxes, tops, lane_height)))
    size = f"0 0 {_WIDTH} {max(bands * band_height - _BAND_GAP, 1)}"
    return tag("svg", stripes, links, shapes, viewBox=size, role="img", aria_label="Partitions")


def _boxes(sizes: Sequence[float]) -> Iterator[_Box]:
    fixed = len(sizes) * (_NARROWEST + _GAP)
    # Leave at least as much room for proportion as the minimum widths take.
    room = max(_WIDTH - fixed, fixed) if fixed < _WIDTH / 2 else fixed / 2
    scale = room / (sum(sizes) or 1)
    band, x = 0, 0.0
    for size in sizes:
        width = min(_NARROWEST + size * scale, _WIDTH)
        if x + width > _WIDTH:
            band, x = band + 1, 0.0
        yield _Box(band, round(x, 1), round(width, 1))
        x += width + _GAP


def _links(boxes: Sequence[_Box], tops: Sequence[int], height: int) -> Iterator[str]:
    for before, after, y1, y2 in zip(boxes, boxes[1:], tops, tops[1:]):
        if before.band == after.band:
            middle = round(after.x - _GAP / 2, 1)
            yield f"M{after.x - _GAP:.1f} {y1 + height / 2}H{middle}V{y2 + height / 2}H{after.x}"


def _shape(
    number: int, part: PartitionEntry, box: _Box, top: int, height: int, colours: Mapping[str, str]
) -> Markup:
    operators = operator_counts(part.nodes)
    room = int(box.width - 10) // _CHARACTER_WIDTH if height > 20 else 0
    label = operators if len(operators) <= room else f"{len(part.nodes)} nodes"
    fill = colours[lane_of(part)]
    return tag(
        "a",
        tag("title", f"{number}. {lane_of(part)}: {operators}"),
        tag("rect", x=box.x, y=top, width=box.width, height=height, rx=2, fill=fill),
        tag("text", label, x=box.x + 6, y=top + height / 2 + 4) if len(label) <= room else "",
        href=f"#partition-{number}",
    )
