"""A request from its first byte to its last: its id, its memory, and its line in the log."""

import asyncio
import itertools
import secrets
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ortcore_serve.errors import Internal, RequestError, Unavailable
from ortcore_serve.log import JsonLog
from ortcore_serve.options import ServerOptions
from ortcore_serve.statistics import Statistics

Result = TypeVar("Result")

# A request of up to this size is converted on the event loop, and gets in when large ones cannot.
SMALL_BYTES = 64 * 1024
# The status that nginx logs for a client that has gone.
_GONE = 499
_MAX_LOGGED = 256


class Ledger:
    """What all calls share."""

    def __init__(self, options: ServerOptions, log: JsonLog) -> None:
        self.options = options
        self.log = log
        self.held_bytes = 0
        # By protocol and HTTP status.
        self.responses = Counter[tuple[str, int]]()
        # One thread, since a message takes many times its size while it is converted.
        self.converter = ThreadPoolExecutor(1, "ortcore-convert")
        prefix = secrets.token_hex(4)
        self.ids = (f"{prefix}-{number}" for number in itertools.count(1))


class Call:
    def __init__(self, ledger: Ledger, protocol: str, target: str) -> None:
        self._ledger = ledger
        self._began = time.perf_counter_ns()
        self._held = 0
        self._status = 200
        self._outcome: dict[str, str] = {}
        # The client's own id for it, if there is one.
        self.request_id = ""
        # What the log says of it.
        self.fields = {"id": next(ledger.ids), "protocol": protocol, "call": target[:_MAX_LOGGED]}
        # Those of the model that it asks to run.
        self.statistics: Statistics | None = None

    def name(self, request_id: str) -> None:
        if request_id:
            self.request_id = request_id
            self.fields["id"] = request_id[:_MAX_LOGGED]

    def hold(self, size: int) -> None:
        """Count `size` as all that the request now holds, or refuse it for lack of room."""
        ledger = self._ledger
        limit = ledger.options.max_held_bytes
        if size > SMALL_BYTES:
            limit -= limit // 8
        if ledger.held_bytes - self._held + size > limit:
            raise Unavailable("The server's memory for requests is full. Try again later.")
        self.hold_accepted(size)

    def hold_accepted(self, size: int) -> None:
        """An accepted request is never refused. Others are, until it has been sent."""
        self._ledger.held_bytes += size - self._held
        self._held = size

    async def convert(self, size: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Decode or encode about `size` bytes, away from the event loop if they are many."""
        if size <= SMALL_BYTES:
            return function(*arguments)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._ledger.converter, function, *arguments)

    def failed(self, error: Exception) -> RequestError:
        """What to tell the client."""
        if not isinstance(error, RequestError):
            error = Internal("The server failed.", "".join(traceback.format_exception(error)))
        self.name(error.request_id)
        self._status, self._outcome = int(error.status), {"error": str(error)}
        if not error.detail:
            return type(error)(str(error))
        self._outcome["detail"] = error.detail
        return type(error)(f"{error} The log has more, under the id {self.fields['id']!r}.")

    def abandoned(self) -> None:
        if self._status == 200:
            self._status, self._outcome = _GONE, {"error": "The client has gone."}

    def end(self) -> None:
        ledger, status = self._ledger, self._status
        elapsed = time.perf_counter_ns() - self._began
        self.hold_accepted(0)
        ledger.responses[self.fields["protocol"], status] += 1
        if self.statistics:
            self.statistics.count_request(elapsed, succeeded=status == 200)
        if status != 200 or (self.statistics and not ledger.options.quiet):
            level = "info" if status == 200 else "error" if status == 500 else "warning"
            timing = {"status": status, "ms": elapsed // 1000 / 1000}
            ledger.log.add(level, {**self.fields, **timing, **self._outcome})
