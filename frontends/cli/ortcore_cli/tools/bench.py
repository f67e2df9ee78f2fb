"""Timing a model, taking turns with ONNX Runtime in a process of its own."""

import contextlib
import importlib.util
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortcore.frontend import Engine, RunContext, Settings, Value, load, save_arrays
from ortcore_cli.tools import timing
from ortcore_cli.tools.engines import Feed, opened
from ortcore_cli.tools.error import json_number, relative_error

PEER = "onnxruntime"
_TURNS = 5
_WARM_UP_SECONDS, _WARM_UP_CALLS = 0.3, 4
# Idle thread pools spin for a while, which would be charged to the other side.
_PAUSE_SECONDS = 0.1


def warm_up(engine: Engine, feeds: Sequence[Feed]) -> None:
    """Repeat the calls until the providers have done what they do for recurring shapes."""

    def call() -> None:
        for feed in feeds:
            engine.run(None, feed, RunContext())

    timing.time_calls(call, _WARM_UP_SECONDS, _WARM_UP_CALLS)
    engine.program.settle()
    call()


def bench(
    path: Path,
    feed: Feed,
    providers: Sequence[Any],
    settings: Settings,
    *,
    seconds: float,
    runs: int = _TURNS,
    beside_peer: bool = True,
) -> dict[str, Any]:
    """JSON-ready times in milliseconds. Each side runs for at least `seconds` and `runs` calls."""
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(opened(load(path), providers, settings))
        ready = time.perf_counter()
        outputs = engine.run(None, feed, RunContext())
        first = time.perf_counter()
        warm_up(engine, [feed])
        peer, skipped = None, "not asked for"
        if beside_peer:
            try:
                peer, skipped = stack.enter_context(_Peer.start(path, feed, settings.threads)), ""
            except _NoPeer as reason:
                skipped = str(reason)

        turn = seconds / _TURNS, math.ceil(runs / _TURNS)
        ours: list[float] = []
        theirs: list[float] = []
        for _ in range(_TURNS):
            ours += timing.time_calls(lambda: engine.run(None, feed, RunContext()), *turn)
            theirs += peer.take_turn(*turn) if peer else []

        result: dict[str, Any] = {
            "providers": list(engine.selection.options),
            "inputs": {name: list(np.shape(value)) for name, value in feed.items()},
            "ortcore": _summary(ours, ready - start, first - ready),
            PEER: None,
        }
        if peer is None:
            return result | {"peer_skipped": skipped}
        return result | {
            PEER: _summary(theirs, peer.about["load"], peer.about["first"])
            | {"version": peer.about["version"]},
            "speedup": statistics.median(theirs) / statistics.median(ours),
            "relative_error": json_number(peer.error_of(outputs)),
        }


def _summary(times: Sequence[float], load: float, first: float) -> dict[str, Any]:
    return {
        "median_ms": 1e3 * statistics.median(times),
        "p90_ms": 1e3 * float(np.quantile(times, 0.9)),
        "runs": len(times),
        "load_ms": 1e3 * load,
        "first_run_ms": 1e3 * first,
    }


class _NoPeer(Exception):
    pass


class _Peer:
    def __init__(self, process: "subprocess.Popen[str]", output_file: Path) -> None:
        self._process = process
        self._output_file = output_file
        self.about = self._read()
        self.take_turn(_WARM_UP_SECONDS, _WARM_UP_CALLS)

    @classmethod
    @contextlib.contextmanager
    def start(cls, model: Path, feed: Feed, threads: int) -> Iterator["_Peer"]:
        if importlib.util.find_spec(PEER) is None:
            raise _NoPeer("it is not installed")
        with tempfile.TemporaryDirectory() as folder:
            feed_file, output_file = Path(folder, "feed.npz"), Path(folder, "outputs.npz")
            save_arrays(feed_file, feed)
            arguments = map(str, (timing.__file__, PEER, model, feed_file, output_file, threads))
            # Its log quotes the model's names as they are, and its errors come in its replies.
            pipe, log = subprocess.PIPE, subprocess.DEVNULL
            with subprocess.Popen(
                [sys.executable, "-P", *arguments], stdin=pipe, stdout=pipe, stderr=log, text=True
            ) as process:
                try:
                    yield cls(process, output_file)
                finally:
                    process.kill()

    def take_turn(self, seconds: float, runs: int) -> list[float]:
        time.sleep(_PAUSE_SECONDS)
        print(json.dumps([seconds, runs]), file=self._process.stdin, flush=True)
        times: list[float] = self._read()["times"]
        time.sleep(_PAUSE_SECONDS)
        return times

    def error_of(self, outputs: Sequence[Value]) -> float:
        with np.load(self._output_file) as theirs:
            return relative_error([outputs[int(n)] for n in theirs], list(theirs.values()))

    def _read(self) -> dict[str, Any]:
        for line in self._process.stdout or ():
            if line.startswith('{"peer"'):
                message: dict[str, Any] = json.loads(line)["peer"]
                if "error" in message:
                    raise _NoPeer(f"it failed: {message['error']}")
                return message
        raise _NoPeer(f"its process ended with status {self._process.wait()}")
