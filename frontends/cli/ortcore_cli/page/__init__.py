"""`explain` as one self-contained HTML page."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources

from ortcore.frontend import (
    DeclinedEntry,
    Explanation,
    PartitionEntry,
    format_bytes,
    operator_counts,
)
from ortcore_cli.page.markup import Markup, table, tag
from ortcore_cli.page.picture import lane_colours, lane_of, picture
from ortcore_cli.tools.costs import Cost, Measurements

OPERATOR_COLUMNS = "operator", "domain", "version", "nodes", "types"
_ROWS = 8


def render_page(title: str, report: Explanation, measured: Measurements | None = None) -> str:
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{checksum}'"
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", f"{title}: placement"),
        tag("style", Markup(style)),
    )
    body = tag(
        "body",
        tag("h1", title),
        tag("p", report.summary()),
        (tag("p", note, class_="hint") for note in report.notes),
        _overview(report.partitions, measured),
        _declined(report.declined),
        _measurements(measured, report.partitions) if measured else (),
        _partitions(report.partitions, measured),
        _control_flow(report),
        tag("h2", "Operators that the model needs"),
        table([name.title() for name in OPERATOR_COLUMNS], operator_rows(report)),
        tag("script", Markup(script)),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def _time(part: PartitionEntry, measured: Measurements) -> float:
    return measured.partitions.get(part.nodes[0].name, 0.0)


def _swatch(colour: str) -> Markup:
    return tag("span", class_="swatch", style=f"background:{colour}")


def _overview(parts: Sequence[PartitionEntry], measured: Measurements | None) -> Iterator[Markup]:
    sizes = [_time(part, measured) if measured else len(part.nodes) for part in parts]
    yield picture(parts, sizes)
    width = "time" if measured else "nodes"
    yield tag("p", f"Partitions in running order; width follows {width}.", class_="hint")
    rows = []
    for lane, colour in lane_colours(parts).items():
        own = [part for part in parts if lane_of(part) == lane]
        weights = format_bytes(sum(part.weight_bytes for part in own))
        spent = [f"{sum(_time(part, measured) for part in own):.2f} ms"] if measured else []
        nodes = sum(len(part.nodes) for part in own)
        rows.append([[_swatch(colour), lane], len(own), nodes, weights, *spent])
    yield table(["Provider", "Partitions", "Nodes", "Weights", *["Time"] * bool(measured)], rows)


def _declined(entries: Sequence[DeclinedEntry]) -> Iterator[Markup]:
    groups: dict[tuple[str, str], list[DeclinedEntry]] = {}
    for entry in entries:
        groups.setdefault((entry.provider, entry.reason), []).append(entry)
    yield tag("h2", "Refusals")
    if not groups:
        yield tag("p", "No provider refused a node.")
    for (provider, reason), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        counts = Counter(entry.op_type for entry in group).most_common(4)
        operators = ", ".join(f"{count} {op_type}" for op_type, count in counts)
        summary = tag("summary", tag("b", provider), f": {reason} ", tag("i", operators))
        yield tag("details", summary, tag("ul", (_node(e.node, e.op_type) for e in group)))


def _measurements(measured: Measurements, parts: Sequence[PartitionEntry]) -> Iterator[Markup]:
    lanes = lane_colours(parts)
    colours = {part.provider: lanes[lane_of(part)] for part in parts}

    def row(cost: Cost) -> list[object]:
        name = [_swatch(colours.get(cost.provider, "gray")), cost.name]
        share = [tag("meter", value=cost.share), f" {cost.share:.0%}"]
        return [tag("span", name, title=cost.provider), f"{cost.milliseconds:.3f}", share]

    yield tag("h2", f"Time: {measured.run_milliseconds:.2f} ms a run")
    tables = (
        table([what, "ms", "Share"], map(row, costs[:_ROWS]))
        for what, costs in (("Operator", measured.operators), ("Node", measured.nodes))
    )
    yield tag("div", tables, class_="columns")
    for use in measured.memory.devices:
        weights, peak = format_bytes(use.weight_bytes), format_bytes(use.peak_bytes)
        yield tag("h2", f"Memory on {use.device}: {weights} of weights, {peak} of activations")
        yield tag("p", f"Alive at the peak, in {use.peak_node}:", class_="hint")
        rows = (
            [t.name, f"{t.dtype}{t.shape}", format_bytes(t.bytes)]
            for t in use.alive_at_peak[:_ROWS]
        )
        yield table(
            ["Tensor", "Type", "Size"], [*rows, ["scratch", "", format_bytes(use.scratch_bytes)]]
        )


def _partitions(parts: Sequence[PartitionEntry], measured: Measurements | None) -> Iterator[Markup]:
    colours = lane_colours(parts)
    yield tag("h2", "Partitions")
    yield Markup('<input id="filter" type="search" placeholder="Find a node or an operator">')
    sections = []
    for number, part in enumerate(parts, 1):
        facts = [format_bytes(part.weight_bytes), *([f"in {part.scope}"] if part.scope else [])]
        facts += [f"{_time(part, measured):.3f} ms"] if measured else []
        summary = tag(
            "summary",
            _swatch(colours[lane_of(part)]),
            tag("b", f"{number}. {lane_of(part)}"),
            f" {operator_counts(part.nodes)} ",
            tag("i", ", ".join(facts)),
        )
        edges = f"Reads {', '.join(part.inputs) or 'nothing'}. Gives {', '.join(part.outputs)}."
        notes = (tag("p", note, class_="hint") for note in (edges, *part.notes))
        nodes = tag("ul", (_node(node.name, node.op_type) for node in part.nodes))
        sections.append(tag("details", summary, notes, nodes, id=f"partition-{number}"))
    yield tag("div", sections, id="partitions")


def _control_flow(report: Explanation) -> Iterator[Markup]:
    if report.control_flow:
        yield tag("h2", "Run by the core")
        yield tag("ul", (_node(node.name, node.op_type) for node in report.control_flow))


def operator_rows(report: Explanation) -> Iterator[Sequence[object]]:
    for o in report.operators:
        yield o.op_type, o.domain or "ai.onnx", o.version, o.count, ", ".join(o.types)


def _node(name: str, op_type: str) -> Markup:
    return tag("li", tag("code", name), " ", tag("i", op_type))
