"""The report, in Markdown."""

from typing import NamedTuple

from benchmarks.gpu.backends import GRAPH_TARGET, TARGET


class Stage(NamedTuple):
    """A command that has ended. `status` is None if it was stopped for want of time."""

    name: str
    status: int | None
    output: str

    @property
    def verdict(self):
        return {0: "passed", None: "OUT OF TIME"}.get(self.status, "FAILED")


def missed_targets(row):
    return [mode for mode, target in row["targets"].items() if row["peer"] / row[mode] < target]


def _ratio(row, mode):
    if "peer" not in row or mode not in row:
        return ""
    return f"{row['peer'] / row[mode]:.2f}{' MISSED' * (mode in missed_targets(row))}"


def _table_row(row):
    cells = [row[key] for key in ("backend", "workload", "precision", "weights")]
    cells.append(f"{row['error']:.1e}{'' if row['is_right'] else ' WRONG'}")
    cells += [f"{row[mode]:.3f}" if mode in row else "" for mode in ("peer", "eager", "graph")]
    cells += [_ratio(row, mode) for mode in ("eager", "graph")]
    return f"| {' | '.join(cells)} |"


def is_right(stages, rows):
    """A row's warnings are fallbacks: its answer and times are not those of the intended path."""
    has_passed = all(stage.status == 0 for stage in stages)
    return has_passed and all(row["is_right"] and not row["warnings"] for row in rows)


def render(devices, stages, rows, seconds, rehearses=False):
    compared = [row for row in rows if "peer" in row and row["targets"]]
    answers = "none wrong" if is_right(stages, rows) else "FAULTS, FALLBACKS OR UNFINISHED CHECKS"
    peers = dict.fromkeys(f"- Peer on {row['backend']}: {row['peer_name']}" for row in rows)
    lines = [
        "# A rehearsal, whose times say nothing of a GPU" if rehearses else "# ortcore on a GPU",
        "",
        f"The run took {seconds:.0f} s.",
        "",
        *(f"- {title}: {device}" for title, device in devices.items()),
        *peers,
        f"- Answers: {answers}.",
        f"- Speed: {sum(not missed_targets(row) for row in compared)} of {len(compared)} compared "
        f"rows meet the targets: {TARGET} times the peer, and for CUDA with a graph {GRAPH_TARGET} "
        "times at batch 1 and in decoding. A prompt has no target.",
    ]
    if any(row["weights"] == "seeded" for row in rows):
        lines.append(
            "- Rows marked seeded ran the same architecture with seeded weights: the pretrained "
            "model was not to be had, or is not float16. PyTorch always runs the seeded one."
        )
    lines += [f"- Warning: {text}" for text in sorted({w for row in rows for w in row["warnings"]})]
    lines += [
        "",
        "| Provider | Workload | Type | Weights | Error | Peer ms | ms | Graph ms | Ratio "
        "| Graph ratio |",
        "|---" * 10 + "|",
        *map(_table_row, sorted(rows, key=lambda row: row["backend"])),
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
