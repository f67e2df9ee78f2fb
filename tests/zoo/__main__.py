"""Run models from scikit-learn and transformers beside ONNX Runtime, exporting those not kept."""

import argparse
import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

from ortcore.planning.selection import parse_providers
from tests.zoo import store
from tests.zoo.architectures import table as architectures
from tests.zoo.estimators import table as estimators
from tests.zoo.runner import Runner


def main():
    parser = argparse.ArgumentParser("python -m tests.zoo", description=__doc__)
    add = parser.add_argument
    add(
        "--providers",
        type=parse_providers,
        default="CPUExecutionProvider",
        help="names, or a JSON list with options",
    )
    add("--match", type=re.compile, default="", help="a regular expression for case names")
    add("--folder", type=Path, default=store.default_root(), help="where exported files are kept")
    add("--verbose", action="store_true", help="list every case, not only those that fail")
    given = parser.parse_args()

    cases = [*estimators.cases(), *architectures.cases()]
    cases = [case for case in cases if given.match.search(case.name)]
    if not cases:
        parser.error(f"no case matches {given.match.pattern!r}")
    print(f"{len(cases)} cases, kept in {given.folder}", flush=True)
    totals, failed = Counter(), False
    with Runner(given.folder, given.providers) as runner:
        for case in cases:
            verdict = runner.run(case)
            totals[verdict.status] += 1
            failed |= verdict.failed
            if verdict.failed or given.verbose:
                detail = textwrap.shorten(verdict.detail, 400)
                print(f"{verdict.status:10} {case.name}  {detail}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in totals.most_common()))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
