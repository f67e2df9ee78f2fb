"""`python -m ortcore.testing --providers NAME`: run ONNX's node cases and count the results."""

import argparse
import sys

from ortcore.planning.selection import CPU, parse_providers
from ortcore.testing import node_cases, run_cases
from ortcore.testing.runner import print_outcomes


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
    return print_outcomes(outcomes, declined=given.declined)


if __name__ == "__main__":
    sys.exit(main())
