"""Check the CUDA and WebGPU providers on a real GPU, time each beside a peer, and write a report.

Exit status: 0 if every answer was right and none came from a fallback, 1 if not or if time ran
out, 2 if there is no GPU, or none for a provider that was named.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import report, timing
from benchmarks.gpu.backends import BACKENDS
from tests.plugins.cuda import double
from tests.plugins.cuda.test_node_cases import SHARDS

ROOT = Path(__file__).parents[2]
_CASES = "test_node_cases.py::test_none_is_wrong_and_the_pinned_ones_pass"
_PYTEST = ("pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
# The checks run side by side in this share of the time. Timing then has the GPU to itself.
_CHECKS_SHARE = 0.45


def run_stage(name, arguments, deadline, rehearses=False):
    # These make the tests use the real GPU, and fail where they would skip for want of one.
    environment = {"ORTCORE_TEST_GPU": str(int(not rehearses)), "ORTCORE_TEST_WEBGPU": "1"}
    environment = {**os.environ, **environment, "HF_HUB_OFFLINE": "1"}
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


def checks(backend):
    folder = f"tests/plugins/{backend.key}"
    for name, files in backend.checks.items():
        paths = [f"{folder}/test_{file}.py" for file in files]
        yield f"{backend.title}: {name}", [*_PYTEST, *paths]
    for letters in SHARDS:
        name = f"{backend.title}: node cases [{letters}]"
        yield name, [*_PYTEST, f"{folder}/{_CASES}[{letters}]"]


def _timings(backends, end, rehearses):
    names = timing.REHEARSED if rehearses else timing.MODELS
    for done, name in enumerate(names):
        # A model may take twice its share of what is left, so that a slow one starves no other.
        share = min(2 / (len(names) - done + 1), 1)
        deadline = time.monotonic() + (end - time.monotonic()) * share
        arguments = ["benchmarks.gpu.timing", name, *(backend.key for backend in backends)]
        yield run_stage(
            f"Timing {name}", arguments + ["--rehearse"] * rehearses, deadline, rehearses
        )


def _survey(keys, rehearses):
    """The details of each provider that has a device, and the reason of each that has none."""
    present, absent = {}, {}
    with double.installed() if rehearses else contextlib.nullcontext():
        for key in keys:
            if reason := BACKENDS[key].why_absent(rehearses):
                absent[BACKENDS[key].title] = reason
            else:
                present[key] = BACKENDS[key].provider.details()
    return present, absent


def _parser():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--providers", nargs="+", choices=BACKENDS, help="by default, those that have a GPU")
    add("--output", type=Path, default=Path("gpu-report.md"))
    add("--seconds", type=float, default=570, help="the time allowed")
    add("--no-checks", action="store_true", help="only time the models, and judge their answers")
    add("--rehearse", action="store_true", help="tiny sizes, on a test double or software adapter")
    return parser


def main(arguments=None):
    given, start = _parser().parse_args(arguments), time.monotonic()
    present, absent = _survey(given.providers or BACKENDS, given.rehearse)
    if not present or (given.providers and absent):
        reasons = (f"{title}: {reason}" for title, reason in absent.items())
        print("This command needs a GPU.", *reasons, sep="\n", file=sys.stderr)
        return 2
    backends = [BACKENDS[key] for key in present]

    wanted = [] if given.no_checks else [check for b in backends for check in checks(b)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        deadline = start + _CHECKS_SHARE * given.seconds
        stages = list(pool.map(lambda check: run_stage(*check, deadline, given.rehearse), wanted))
    timed = list(_timings(backends, start + given.seconds, given.rehearse))
    lines = (line for stage in timed for line in stage.output.splitlines())
    rows = [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]

    devices = {
        b.title: f"{d['devices'][0]}, {d['version']}" for b, d in zip(backends, present.values())
    }
    devices |= {title: f"not run: {reason}" for title, reason in absent.items()}
    text = report.render(devices, stages + timed, rows, time.monotonic() - start, given.rehearse)
    given.output.parent.mkdir(parents=True, exist_ok=True)
    given.output.write_text(text, "utf-8")
    print(text, f"Written to {given.output}", sep="\n")
    return int(not report.is_right(stages + timed, rows))


if __name__ == "__main__":
    sys.exit(main())
