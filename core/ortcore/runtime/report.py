"""What ran where, and why: the result of `explain()`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from ortcore.contract.plan import DeclinedEntry, NodeEntry, PartitionEntry
from ortcore.contract.text import multiline
from ortcore.runtime.stage import Entry

_MAX_OPERATORS_SHOWN = 8
_MAX_PARTITIONS_SHOWN = 60


@dataclass(frozen=True)
class OperatorEntry:
    """An operator version that the model needs, with the types of its inputs and outputs."""

    domain: str
    op_type: str
    version: int
    types: list[str]
    count: int


@dataclass
class Explanation:
    partitions: list[PartitionEntry] = field(default_factory=list)
    declined: list[DeclinedEntry] = field(default_factory=list)
    # The If, Loop and Scan nodes that the core runs; their bodies are among the partitions.
    control_flow: list[NodeEntry] = field(default_factory=list)
    operators: list[OperatorEntry] = field(default_factory=list)
    # What the report rests on, and what it cannot show.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Explanation":
        report = cls()
        for entry in entries:
            if isinstance(entry, PartitionEntry):
                report.partitions.append(entry)
            elif isinstance(entry, DeclinedEntry):
                report.declined.append(entry)
            else:
                report.control_flow.append(entry)
        report.declined = list(dict.fromkeys(report.declined))
        return report

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return str(self)

    def summary(self) -> str:
        nodes = Counter[str]()
        for part in self.partitions:
            nodes[part.provider] += len(part.nodes)
        shares = ", ".join(f"{count} on {provider}" for provider, count in nodes.items())
        totals = f"{_count(nodes.total(), 'node')} in {_count(len(self.partitions), 'partition')}"
        return f"{totals}: {shares}" if shares else totals

    def __str__(self) -> str:
        lines = [self.summary()]
        for number, part in enumerate(self.partitions[:_MAX_PARTITIONS_SHOWN], 1):
            lines += _partition_lines(number, part)
        if (hidden := len(self.partitions) - _MAX_PARTITIONS_SHOWN) > 0:
            lines.append(f"     and {hidden} more; to_dict() has them all")
        if self.control_flow:
            lines.append(f"Run by the core: {operator_counts(self.control_flow)}")
        return multiline(*lines, *self._declined_lines(), *self.notes)

    def _declined_lines(self) -> list[str]:
        groups: dict[tuple[str, str, str], list[str]] = {}
        for entry in self.declined:
            groups.setdefault((entry.provider, entry.op_type, entry.reason), []).append(entry.node)
        lines = ["Declined:"] if groups else []
        for (provider, op_type, reason), names in groups.items():
            which = repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            lines.append(f"  {provider}, {op_type} {which}: {reason}")
        return lines


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def _partition_lines(number: int, part: PartitionEntry) -> list[str]:
    where = part.device + (f" on {part.host}" if part.host != "local" else "")
    scope = f", in {part.scope}" if part.scope else ""
    size = f"{_count(len(part.nodes), 'node')}, {format_bytes(part.weight_bytes)} of weights"
    heading = f"{number:3}. {part.provider} ({where}): {size}{scope}"
    return [heading, *(f"     {line}" for line in (operator_counts(part.nodes), *part.notes))]


def operator_counts(nodes: list[NodeEntry]) -> str:
    counts = Counter(node.op_type for node in nodes).most_common()
    shown = ", ".join(f"{count} {op_type}" for op_type, count in counts[:_MAX_OPERATORS_SHOWN])
    rest = sum(count for _, count in counts[_MAX_OPERATORS_SHOWN:])
    return f"{shown}, {rest} more" if rest else shown


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")
