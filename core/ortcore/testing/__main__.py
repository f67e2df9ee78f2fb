"""`python -m ortcore.testing --providers NAME`: run ONNX's node cases and count the results."""

import argparse
import sys
from collections import Counter

from ortcore.lineup import CPU, parse_providers
from ortcore.testing import node_cases, run_cases


def main() -> int:
    parser = argparse.ArgumentParser("python -m ortcore.testing", description=__doc__)
    parser.add_argument("--providers", default=CPU, help="names, or a JSON list with options")
    parser.add_argument("--strict", action="store_true", help="allow no fallback")
    parser.add_argument("--tolerance", type=float, default=0.0, help="least rtol and atol")
    parser.add_argument("--match", default="", help="a regular expression for the cases' names")
    parser.add_argument("--declined", action="store_true", help="list declined cases too")
    given = parser.parse_args()
    outcomes = run_cases(
        parse_providers(given.providers),
        node_cases(given.match),
        strict=given.strict,
        tolerance=given.tolerance,
    )
    faults = [o for o in outcomes if o.status not in ("passed", "declined")]
    for outcome in faults + [o for o in outcomes if o.status == "declined" and given.declined]:
        print(f"{outcome.status:8} {outcome.name}: {outcome.detail:.300}")
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"{len(outcomes)} cases:", ", ".join(f"{n} {status}" for status, n in counts.items()))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
