"""Generated nodes as packages, beside NumPy: `python -m tests.plugins.coreml.generated`."""

import argparse
import sys
from collections import Counter

from ortcore_coreml.provider import CoreMLProvider
from tests.differential.judge import FAULTS
from tests.differential.registry import operators
from tests.differential.runner import Runner
from tests.plugins.coreml.mac import NAME, pretend_in_worker


def built_operators():
    built = {op_type for _, op_type in CoreMLProvider.operators()}
    return [op_type for op_type in operators() if op_type in built]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--match", default="", help="operator types; by default those with builders"
    )
    parser.add_argument("--seeds", type=int, default=20, help="cases for each operator")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--declined", action="store_true", help="list declined cases too")
    given = parser.parse_args()
    listed, totals = (*FAULTS, *["declined"] * given.declined), Counter()
    seeds = range(given.first, given.first + given.seeds)
    with Runner([NAME], setup=pretend_in_worker) as runner:
        for verdict in runner.run(
            operators(given.match) if given.match else built_operators(), seeds
        ):
            totals[verdict.status] += 1
            if verdict.status in listed:
                print(verdict, flush=True)
    print(f"{totals.total()} cases:", ", ".join(f"{n} {status}" for status, n in totals.items()))
    return int(any(totals[status] for status in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
