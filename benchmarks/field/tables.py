"""The results as Markdown."""

import statistics
from dataclasses import dataclass, field

from benchmarks.field.race import Result

_RATIOS = "speed", "first start", "next start", "memory"
_PEERS = "Workload", "ONNX Runtime", "Its start", "Its memory", "Plain OpenVINO"
_COLUMNS = *_PEERS, *map(str.capitalize, _RATIOS)


@dataclass
class Row:
    family: str
    name: str
    result: Result | None = None
    # Why there is no result.
    failure: str = ""
    # As from `Workload.count`, for the phases that were timed.
    work: dict[tuple[str, str], float] = field(default_factory=dict)

    def rates(self):
        """For each counted phase: its name, its unit, and ONNX Runtime's and ortcore's rates."""
        for (phase, unit), amount in self.work.items():
            runtimes = self.result.peer, self.result.ours
            yield phase, f"{unit}/s", *(amount / figures.seconds[phase] for figures in runtimes)


def _line(*cells):
    return f"| {' | '.join(cells)} |"


def _head(*columns):
    return f"{_line(*columns)}\n{'|---' * len(columns)}|"


def ratios_head():
    caption = "Ratios are ONNX Runtime's figure over ortcore's: above 1, ortcore is better."
    return f"{caption}\n\n{_head(*_COLUMNS, 'Error')}"


def ratios_line(row):
    if not (result := row.result):
        reason = " ".join(row.failure.replace("|", "/").split())
        return _line(row.name, *[""] * (len(_COLUMNS) - 1), f"**failed**: {reason}")
    peer = result.peer
    return _line(
        row.name,
        f"{1e3 * peer.seconds['run']:.1f} ms",
        f"{peer.start_seconds:.2f} s",
        f"{peer.peak_bytes / 1e6:.0f} MB",
        f"{result.openvino_speed:.2f}" if result.openvino_speed else "",
        *(f"{result.ratios()[name]:.2f}" for name in _RATIOS),
        " ".join([f"{result.error:.1e}", *(f"**{fault}**" for fault in result.faults)]),
    )


def means(rows):
    """The geometric mean of each ratio, over the rows that have a result."""
    ratios = [row.result.ratios() for row in rows if row.result]
    return {name: statistics.geometric_mean(r[name] for r in ratios) for name in _RATIOS if ratios}


def means_line(label, rows):
    found = means(rows)
    cells = (f"**{found[name]:.2f}**" if found else "" for name in _RATIOS)
    count = sum(bool(row.result) for row in rows)
    return _line(f"**{label}**, geometric mean of {count}", *[""] * (len(_PEERS) - 1), *cells, "")


def rates_table(rows, limits):
    """`limits` has the machine's best rate by unit."""
    yield (
        "Work is counted as the file holds the weights, against the float32 peak. "
        "Narrower weights or integer arithmetic can pass 100%.\n"
    )
    yield _head("Workload", "Phase", "ONNX Runtime", "ortcore", "Of the machine's limit")
    for row in rows:
        for phase, unit, peer, ours in row.rates():
            share = f"{ours / limits[unit]:.0%}"
            yield _line(row.name, phase, f"{peer:.1f} {unit}", f"{ours:.1f} {unit}", share)
