"""The server's log: a line of JSON for each event, so that clients' text stays text."""

import contextlib
import functools
import json
import logging
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import orjson

_MAX_WAITING = 20_000
_FLUSH_SECONDS = 0.05
_LAST_FLUSH_SECONDS = 2

logger = logging.getLogger("ortcore.serve")


class JsonLog(logging.Handler):
    """A thread writes the lines. If nobody reads them, they are dropped and requests go on."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._waiting: deque[tuple[float, str, dict[str, Any]]] = deque()
        self._closing = threading.Event()

    def add(self, level: str, fields: dict[str, Any]) -> None:
        """For requests, some of which take less time than making a `LogRecord` does."""
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append((time.time(), level, fields))
        else:
            self.dropped += 1

    def emit(self, record: logging.LogRecord) -> None:
        self.add(record.levelname.lower(), {"message": self.format(record)})

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Takes all of the process's log records and warnings."""
        writer = threading.Thread(target=self._write, name="ortcore-log", daemon=True)
        writer.start()
        logging.root.addHandler(self)
        logger.setLevel(logging.INFO)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
                yield
        finally:
            logging.root.removeHandler(self)
            self._closing.set()
            writer.join(_LAST_FLUSH_SECONDS)

    def _write(self) -> None:
        # A stream of its own: Python could not exit while this thread held the lock of sys.stderr.
        with open(sys.stderr.fileno(), "wb", closefd=False) as stream:
            is_last = False
            while not is_last:
                is_last = self._closing.wait(_FLUSH_SECONDS)
                lines = [_line(*self._waiting.popleft()) for _ in range(len(self._waiting))]
                with contextlib.suppress(OSError):
                    stream.write("\n".join([*lines, ""]).encode())
                    stream.flush()


def _line(when: float, level: str, fields: dict[str, Any]) -> str:
    stamp = f"{_second(int(when))}.{int(when % 1 * 1000):03}Z"
    entry = {"time": stamp, "level": level, **fields}
    # orjson is many times quicker, but leaves a terminal's controls above ASCII unescaped.
    with contextlib.suppress(orjson.JSONEncodeError):
        if (line := orjson.dumps(entry).decode()).isprintable():
            return line
    return json.dumps(entry, separators=(",", ":"))


@functools.lru_cache(1)
def _second(when: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(when))
