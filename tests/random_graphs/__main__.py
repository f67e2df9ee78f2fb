"""`python -m tests.random_graphs --providers NAME`: judge random graphs in float64."""

import argparse
import importlib
import sys
from collections import Counter

import onnx

from ortcore.planning.selection import CPU, parse_providers
from tests.random_graphs.judge import FAULTS, verdicts
from tests.random_graphs.steps import draw

_STAND_INS = {"cuda": "tests.plugins.cuda.double", "coreml": "tests.plugins.coreml.mac"}


def main():
    parser = argparse.ArgumentParser("python -m tests.random_graphs", description=__doc__)
    parser.add_argument("--providers", default=CPU, help="names, or a JSON list with options")
    parser.add_argument("--stand-in", choices=_STAND_INS, help="for hardware that is absent")
    parser.add_argument("--count", type=int, default=500, help="how many graphs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--fallbacks", action="store_true", help="list those that fell back too")
    parser.add_argument("--show", type=int, metavar="SEED", help="print and judge one graph")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.count)
    if given.show is not None:
        seeds, (graph, outputs) = [given.show], draw(given.show)
        model, _ = graph.model(outputs)
        for tensor in model.graph.initializer:  # The printer leaves out raw data.
            array = graph.constants[tensor.name]
            print(tensor.name, list(array.shape), array.ravel()[:12].tolist())
        model.graph.ClearField("initializer")
        print(onnx.printer.to_text(model.graph), [feed["x"].shape for feed in graph.feeds])
    setup = given.stand_in and importlib.import_module(_STAND_INS[given.stand_in]).pretend_in_worker
    totals = Counter()
    for verdict in verdicts(seeds, parse_providers(given.providers), setup):
        totals[verdict.status] += 1
        if verdict.status in FAULTS or (given.fallbacks and verdict.detail):
            print(verdict, flush=True)
    print(f"{totals.total()} graphs:", ", ".join(f"{n} {status}" for status, n in totals.items()))
    return int(any(totals[status] for status in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
