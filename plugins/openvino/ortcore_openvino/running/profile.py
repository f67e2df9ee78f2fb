"""OpenVINO's own timings, as spans named after ONNX nodes."""

import re
import time
from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Observer, Span

PROVIDER_NAME = "OpenVINOExecutionProvider"

_LABEL = re.compile(r"(\d+)/\d+")


def report_nodes(
    request: Any, nodes: Sequence[tuple[str, str]], start: int, observer: Observer
) -> None:
    """Lay the nodes' times end to end from `start`. Fused nodes count as the one that ran."""
    elapsed = time.perf_counter_ns() - start
    durations: dict[int, float] = {}
    number = 0
    for entry in request.profiling_info:
        # A node that OpenVINO added, such as a change of layout, counts with the one before.
        if label := _LABEL.match(entry.node_name):
            number = int(label[1])
        if seconds := entry.real_time.total_seconds():
            durations[number] = durations.get(number, 0) + seconds
    # OpenVINO reports means over all calls, without the time between nodes. So they give shares.
    total = sum(durations.values())
    shares = {n: seconds / total for n, seconds in durations.items()} if total else {0: 1.0}
    for number, share in shares.items() if nodes else ():
        name, op_type = nodes[number]
        end = start + int(elapsed * share)
        observer.record(Span("node", name, PROVIDER_NAME, start, end, op_type))
        start = end
