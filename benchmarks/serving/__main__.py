"""`python -m benchmarks.serving --kserve PYTHON` races KServe, and `--soak 600` overloads ortcore.

PYTHON is that of another environment, with `kserve` and `onnxruntime`.
"""

import argparse
import asyncio

from uvicorn.loops.auto import auto_loop_factory

from benchmarks.serving.race import race
from benchmarks.serving.soak import soak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--kserve", metavar="PYTHON")
    mode.add_argument("--soak", type=int, metavar="SECONDS")
    parser.add_argument("--clients", type=int, nargs="+", default=[16])
    parser.add_argument("--seconds", type=float, default=1.5, help="of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        if given.kserve:
            runner.run(race(given.kserve, given.clients, given.seconds, given.rounds))
        else:
            runner.run(soak(given.soak))


if __name__ == "__main__":
    main()
