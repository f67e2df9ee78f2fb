"""The table and chart of docs/performance.md, from `workloads --json FILE`."""

import argparse
import json
import math
import statistics
from pathlib import Path

from benchmarks import models
from benchmarks.turns import ONNXRUNTIME, OPENVINO, ORTCORE
from benchmarks.workloads import TUNED
from ortcore.graph.model import load
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.settings import Settings
from ortcore.plugin import attributes, static_shape

SERIES = {
    OPENVINO: ("plain OpenVINO", "#999999"),
    ORTCORE: ("ortcore", "#0072b2"),
    TUNED: ("ortcore, tuned", "#e69f00"),
}


def product_flops(workload):
    """The multiplications and additions of the products and convolutions, as the model has them."""
    settings = Settings(shapes={name: array.shape for name, array in workload.feed().items()})
    graph = prepare(load(models.path(workload.model)), settings, make_context(settings)).graph
    total = 0
    for node in graph:
        if node.op_type in ("MatMul", "MatMulInteger", "Gemm", "Conv"):
            left, right = (static_shape(value) for value in node.inputs[:2])
            terms = left[0] if attributes(node).get("transA") else left[-1]
            terms = math.prod(right[1:]) if node.op_type == "Conv" else terms
            total += 2 * terms * math.prod(static_shape(node.outputs[0]))
    return total


def speeds(row):
    return {name: row["ms"][ONNXRUNTIME] / row["ms"][name] for name in SERIES if name in row["ms"]}


def table(results):
    """With two more columns if the results are from a run with `--tolerance`."""
    workloads = {workload.label: workload for workload in models.WORKLOADS}
    rows = results["workloads"]
    is_tuned = TUNED in rows[0]["ms"]
    heads = ["Workload", "ONNX Runtime", "Plain OpenVINO", "ortcore", "Of peak"]
    heads += ["Tuned", "Its error"] * is_tuned
    yield _line(heads)
    yield "|---" * len(heads) + "|"
    for row in rows:
        speed = speeds(row)
        rate = product_flops(workloads[row["workload"]]) / row["ms"][ORTCORE] / 1e6
        cells = [row["workload"], f"{row['ms'][ONNXRUNTIME]:.1f} ms", f"{speed[OPENVINO]:.2f}"]
        cells += [f"{speed[ORTCORE]:.2f}", f"{rate / results['gflops']:.0%}"]
        if is_tuned:
            cells += [f"{speed[TUNED]:.2f}", f"{row['error'][TUNED]:.1e}"]
        yield _line(cells)
    cells = ["Geometric mean", "", _mean(rows, OPENVINO), f"**{_mean(rows, ORTCORE)}**", ""]
    if is_tuned:
        floats = [row for row in rows if "int8" not in row["workload"]]
        cells += [f"**{_mean(floats, TUNED)}** (float)", ""]
    yield _line(cells)


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _mean(rows, name):
    return f"{statistics.geometric_mean(speeds(row)[name] for row in rows):.2f}"


def chart(rows):
    left, top, bar, width = 150, 40, 11, 760
    series = [SERIES[name] for name in speeds(rows[0])]
    group = bar * len(series) + 12
    height = top + group * len(rows) + 14
    scale = (width - left - 50) / max(max(speeds(row).values()) for row in rows)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    )
    for number, (label, colour) in enumerate(series):
        x = left + 140 * number
        yield f'<rect x="{x}" y="12" width="12" height="12" fill="{colour}"/>'
        yield f'<text x="{x + 17}" y="22">{label}</text>'
    line = left + scale
    yield f'<path d="M{line:.0f} {top - 6}V{height - 20}" stroke="#555" stroke-dasharray="3"/>'
    yield f'<text x="{line:.0f}" y="{height - 6}" text-anchor="middle">ONNX Runtime\'s speed</text>'
    for number, row in enumerate(rows):
        y = top + group * number
        yield f'<text x="{left - 8}" y="{y + 20}" text-anchor="end">{row["workload"]}</text>'
        for (name, speed), offset in zip(speeds(row).items(), range(y, y + group, bar)):
            size, colour = speed * scale, SERIES[name][1]
            yield f'<rect x="{left}" y="{offset}" width="{size:.0f}" height="10" fill="{colour}"/>'
            x = left + size + 4
            yield f'<text x="{x:.0f}" y="{offset + 9}" font-size="10">{speed:.2f}</text>'
    yield "</svg>"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="the .svg file to write")
    given = parser.parse_args()
    results = json.loads(given.results.read_text())
    print(f"{results['machine']}; peak {results['gflops']:.0f} GFLOP/s", *table(results), sep="\n")
    given.chart.write_text("\n".join(chart(results["workloads"])) + "\n")


if __name__ == "__main__":
    main()
