"""The report, in Markdown."""

from typing import NamedTuple

EAGER_TARGET, GRAPH_TARGET = 1.0, 1.5


class Stage(NamedTuple):
    """A command that has ended. `status` is None if it was stopped for want of time."""

    name: str
    status: int | None
    output: str

    @property
    def verdict(self):
        return {0: "passed", None: "OUT OF TIME"}.get(self.status, "FAILED")


def missed_targets(row):
    ratios = {mode: row["peer"] / row[mode] for mode in ("eager", "graph")}
    targets = {"eager": EAGER_TARGET, **({"graph": GRAPH_TARGET} if row["batch"] == 1 else {})}
    return [mode for mode, target in targets.items() if ratios[mode] < target]


def _table_row(row):
    cells = [row["workload"], row["precision"], row["weights"], f"{row['error']:.1e}"]
    cells[-1] += "" if row["is_right"] else " WRONG"
    cells += [f"{row[mode]:.3f}" if mode in row else "" for mode in ("peer", "eager", "graph")]
    for mode in ("eager", "graph"):
        missed = " MISSED" if "peer" in row and mode in missed_targets(row) else ""
        cells.append(f"{row['peer'] / row[mode]:.2f}{missed}" if "peer" in row else "")
    return f"| {' | '.join(cells)} |"


def is_right(stages, rows):
    """A row's warnings are fallbacks: its answer and times are not those of the intended path."""
    has_passed = all(stage.status == 0 for stage in stages)
    return has_passed and all(row["is_right"] and not row["warnings"] for row in rows)


def render(details, stages, rows, seconds):
    compared = [row for row in rows if "peer" in row]
    answers = "none wrong" if is_right(stages, rows) else "FAULTS, FALLBACKS OR UNFINISHED CHECKS"
    peers = ", ".join(dict.fromkeys(row["peer_name"] for row in rows)) or "not reached"
    lines = [
        f"# ortcore on {details['devices'][0]}",
        "",
        f"{details['version']}. The run took {seconds:.0f} s.",
        "",
        f"- Answers: {answers}.",
        f"- Speed: {sum(not missed_targets(row) for row in compared)} of {len(compared)} compared "
        f"rows meet the targets: {EAGER_TARGET} times the peer, and {GRAPH_TARGET} times at batch "
        "1 with a graph.",
        f"- Peer: {peers}.",
    ]
    if any(row["weights"] == "seeded" for row in rows):
        lines.append(
            "- Rows marked seeded ran the same architecture with seeded weights: the pretrained "
            "model was not to be had, or is not float16. PyTorch always runs the seeded one."
        )
    lines += [f"- Warning: {text}" for text in sorted({w for row in rows for w in row["warnings"]})]
    lines += [
        "",
        "| Workload | Type | Weights | Error | Peer ms | ms | Graph ms | Ratio | Graph ratio |",
        "|---" * 9 + "|",
        *map(_table_row, rows),
    ]
    for stage in stages:
        kept = [line for line in stage.output.strip().splitlines() if not line.startswith("{")]
        shown = kept[-1:] if stage.status == 0 else kept[-60:]
        lines += [
            "",
            f"## {stage.name}: {stage.verdict}",
            *(["", "```", *shown, "```"] if shown else []),
        ]
    return "\n".join(lines) + "\n"
