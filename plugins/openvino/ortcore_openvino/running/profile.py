"""OpenVINO's own timings, as spans named after ONNX nodes."""

import re
import time
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Observer, Span
from ortcore_openvino.running.compiled import Label

PROVIDER_NAME = "OpenVINOExecutionProvider"

_LABEL = re.compile(r"(\d+)/\d+")
_COSTLY_KERNELS = ("FullyConnected", "MatMul", "Convolution", "Deconvolution")
_COSTLY_OPERATORS = ("MatMul", "Gemm", "Conv", "Attention")


def labels(graph: ir.Graph) -> list[Label]:
    """Each node's name and type, and the position of the costly node that it may be fused into."""
    found: list[Label] = []
    costly: dict[ir.Value | None, int] = {}
    for number, node in enumerate(graph):
        is_costly = any(word in node.op_type for word in _COSTLY_OPERATORS)
        before = [costly[value] for value in node.inputs if value in costly]
        kernel = number if is_costly else max(before, default=number)
        found.append((node.name or "", node.op_type, kernel))
        if (is_costly or before) and len(node.outputs[0].uses()) == 1:
            costly[node.outputs[0]] = kernel
    return found


def report_nodes(request: Any, nodes: Sequence[Label], start: int, observer: Observer) -> None:
    """Lay the nodes' times end to end from `start`."""
    elapsed = time.perf_counter_ns() - start
    durations: dict[int, float] = {}
    number = 0
    for entry in request.profiling_info:
        # A node that OpenVINO added, such as a change of layout, counts with the one before.
        if label := _LABEL.match(entry.node_name):
            number = int(label[1])
            # A fused kernel bears the name of its last node, such as the addition of a bias.
            _, _, costly = nodes[number]
            is_attention = entry.node_type == "Subgraph" and "Attention" in nodes[costly][1]
            if is_attention or entry.node_type.startswith(_COSTLY_KERNELS):
                number = costly
        if seconds := entry.real_time.total_seconds():
            durations[number] = durations.get(number, 0) + seconds
    # OpenVINO reports means over all calls, without the time between nodes. So use ratios.
    total = sum(durations.values())
    shares = {n: seconds / total for n, seconds in durations.items()} if total else {0: 1.0}
    for number, share in shares.items() if nodes else ():
        name, op_type, _ = nodes[number]
        end = start + int(elapsed * share)
        observer.record(Span("node", name, PROVIDER_NAME, start, end, op_type))
        start = end
