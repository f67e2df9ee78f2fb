"""Compare NumPy with ONNX Runtime and onnx.reference, or other providers with NumPy."""

import argparse
import sys
from collections import Counter

from ortcore.planning.selection import parse_providers
from ortcore.testing import run_model
from tests.differential.judge import FAULTS, NUMPY, ORACLES, attempt
from tests.differential.registry import generate, operators
from tests.differential.runner import Runner


def _arguments():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    add = parser.add_argument
    add("--providers", type=parse_providers, help="names, or a JSON list with options")
    add("--fallback", action="store_true", help="let later providers take what these decline")
    add("--tolerance", type=float, default=0.0, help="least rtol and atol for --providers")
    add("--match", default="", help="a regular expression for operator types")
    add("--seeds", type=int, default=200, help="cases for each operator")
    add("--first", type=int, default=0, help="the first seed")
    add("--list", default="", help="further statuses to list, such as disputed,unchecked")
    add("--most", type=int, default=3, help="lines for each operator and status")
    add("--show", nargs="+", metavar="OP:SEED", help="print these cases and every answer")
    return parser.parse_args()


def _show(op_type, seed, providers):
    case, model, feed = generate(op_type, int(seed))
    print(f"--- {op_type} seed {seed}, fed {list(feed)}\n{case}")
    print(f"{NUMPY}: {attempt(run_model, model, feed, [NUMPY])!r}")
    if providers:
        print(f"{providers}: {attempt(run_model, model, feed, providers, strict=True)!r}")
    for name, oracle in ORACLES.items():
        print(f"{name}: {attempt(oracle, model, feed)!r}", flush=True)


def main():
    given = _arguments()
    if given.show:
        for name in given.show:
            _show(*name.split(":"), given.providers)
        return 0
    listed, totals, lines = {*FAULTS, *given.list.split(",")}, Counter(), Counter()
    seeds = range(given.first, given.first + given.seeds)
    with Runner(given.providers, strict=not given.fallback, tolerance=given.tolerance) as runner:
        for verdict in runner.run(operators(given.match), seeds):
            totals[verdict.status] += 1
            lines[verdict.op_type, verdict.status] += 1
            if verdict.status in listed and lines[verdict.op_type, verdict.status] <= given.most:
                print(verdict, flush=True)
    print(f"{totals.total()} cases:", ", ".join(f"{n} {status}" for status, n in totals.items()))
    return int(any(totals[status] for status in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
