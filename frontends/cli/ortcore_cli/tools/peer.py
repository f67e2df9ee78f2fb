"""ONNX Runtime in a process of its own, for `bench` to compare with."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortcore.frontend import Value, save_arrays
from ortcore_cli.tools import timing
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.setup import Feed

PEER = "onnxruntime"
# Idle thread pools spin for a while, which would be charged to the other side.
_PAUSE_SECONDS = 0.1


class NoPeer(Exception):
    """Why ONNX Runtime cannot be timed."""


class Peer:
    def __init__(self, process: "subprocess.Popen[str]", output_file: Path) -> None:
        self._process = process
        self._output_file = output_file
        self.about = self._read()
        self.take_turn(*timing.WARM_UP)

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
                    raise NoPeer(f"it failed: {message['error']}")
                return message
        raise NoPeer(f"its process ended with status {self._process.wait()}")


@contextlib.contextmanager
def start_peer(model: str, feed: Feed, threads: int) -> Iterator[Peer]:
    if importlib.util.find_spec(PEER) is None:
        raise NoPeer("it is not installed")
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
                yield Peer(process, output_file)
            finally:
                process.kill()
