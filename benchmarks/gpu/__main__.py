"""Check the CUDA provider on a real GPU, time it beside a peer, and write a report.

Exit status: 0 if every answer was right and none came from a fallback, 1 if not or if time ran
out, 2 if there is no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import report
from benchmarks.gpu.architectures import ARCHITECTURES
from ortcore_cuda.availability import why_not_starting
from ortcore_cuda.provider import CudaProvider
from tests.plugins.cuda.test_node_cases import SHARDS

ROOT = Path(__file__).parents[2]
_TESTS = {
    "Contract suite": ["test_contract.py", "test_interop.py"],
    "Kernels against float64": ["test_kernels.py"],
    "MatMul and convolutions": ["test_matmul.py", "test_windows.py"],
    "Exactness and large sizes": ["test_exactness.py", "test_sizes.py"],
    "Random graphs": ["test_random_graphs.py"],
}
_CASES = "tests/plugins/cuda/test_node_cases.py::test_none_is_wrong_and_the_pinned_ones_pass"
_PYTEST = ("pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
# The checks run side by side in this share of the time. Timing then has the GPU to itself.
_CHECKS_SHARE = 0.45


def run_stage(name, arguments, deadline):
    environment = {**os.environ, "ORTCORE_TEST_GPU": "1", "HF_HUB_ETAG_TIMEOUT": "3"}
    environment.setdefault("ORTCORE_TEST_CACHE", str(ROOT / ".pytest_cache/cases"))
    print(f"{name}...", file=sys.stderr, flush=True)
    # A file, unlike a pipe, keeps what a stopped stage had printed and waits for no grandchild.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            status = subprocess.run(
                [sys.executable, "-u", "-m", *arguments],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=max(deadline - time.monotonic(), 0),
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        output.seek(0)
        return report.Stage(name, status, output.read())


def checks():
    for name, files in _TESTS.items():
        paths = [f"tests/plugins/cuda/{file}" for file in files]
        yield name, [*_PYTEST, *paths]
    for letters in SHARDS:
        yield f"Node cases [{letters}]", [*_PYTEST, f"{_CASES}[{letters}]"]


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=570, help="the time allowed")
    given = parser.parse_args(arguments)
    start = time.monotonic()
    if reason := why_not_starting():
        print(f"This command needs an NVIDIA GPU: {reason}", file=sys.stderr)
        return 2
    details = CudaProvider.details()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        deadline = start + _CHECKS_SHARE * given.seconds
        stages = list(pool.map(lambda check: run_stage(*check, deadline), checks()))
    rows = []
    for done, name in enumerate(ARCHITECTURES):
        # A model may take twice its share of what is left, so that a slow one starves no other.
        left = start + given.seconds - time.monotonic()
        deadline = time.monotonic() + left * min(2 / (len(ARCHITECTURES) - done + 1), 1)
        stages.append(run_stage(f"Timing {name}", ["benchmarks.gpu.speed", name], deadline))
        lines = stages[-1].output.splitlines()
        rows += [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]

    text = report.render(details, stages, rows, time.monotonic() - start)
    given.output.parent.mkdir(parents=True, exist_ok=True)
    given.output.write_text(text, "utf-8")
    print(text, f"Written to {given.output}", sep="\n")
    return int(not report.is_right(stages, rows))


if __name__ == "__main__":
    sys.exit(main())
