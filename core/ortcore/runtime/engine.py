"""A planned model, ready for calls. The public sessions are thin layers over this."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortcore.contract.errors import Fail
from ortcore.contract.executable import LinkedRun, OwnedOutputs, RunContext
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import Interface
from ortcore.contract.types import Value
from ortcore.runtime.feeds import FeedChecker
from ortcore.runtime.ownership import owned, writable_buffers
from ortcore.runtime.program import Program
from ortcore.runtime.report import Explanation
from ortcore.runtime.stage import Call

# How many programs are kept besides the usual one.
_MAX_DEPARTURES = 8


class Engine:
    """Thread-safe. Call `close` when no run is in progress.

    Args:
        build: gives a program, and the way to call it with the session's observers attached.
            `build(())` gives the usual one. A call that overrides an initializer, or gives a
            scalar input another shape, runs `build(names of those inputs)`: its "departures".
    """

    def __init__(
        self,
        interface: Interface,
        transfers: Transfers,
        build: Callable[[tuple[str, ...]], tuple[Program, Call]],
    ) -> None:
        self.interface = interface
        self.transfers = transfers
        self.checker = FeedChecker(interface, transfers, any_scalar=True)
        self.program, self._call = build(())
        self._build = build
        self._departures: dict[tuple[str, ...], tuple[Program, Call]] = {}
        self._lock = threading.Lock()

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run: RunContext
    ) -> list[Value]:
        """The named outputs, or all of them, on the host and owned by the caller."""
        inputs, outputs = self.execute(names, feed, run)
        if type(outputs) is OwnedOutputs:
            return [*outputs]
        if self.transfers.memories:
            outputs = [self.transfers.move(value, HOST) for value in outputs]
        return owned(outputs, inputs)

    def execute(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run: RunContext
    ) -> tuple[list[Value], Sequence[Value]]:
        """The checked inputs, and the outputs as they were computed: on any device, maybe views.

        `run.buffers` may hold any tensors. An output that was written in place is its buffer.
        """
        inputs, departures = self.checker.inputs(feed)
        call = self._departing(departures) if departures else self._call
        wanted = self.checker.output_positions(names) if names else None
        if run.terminate:
            run.stop_if_terminated()
        outputs = self._into_buffers(call, inputs, run) if run.buffers else call(inputs, run)
        if wanted is None:
            return inputs, outputs
        chosen = [outputs[at] for at in wanted]
        is_owned = type(outputs) is OwnedOutputs and len(set(wanted)) == len(wanted)
        return inputs, OwnedOutputs(chosen) if is_owned else chosen

    def _into_buffers(self, call: Call, inputs: Sequence[Value], run: RunContext) -> list[Value]:
        inner = LinkedRun.copy_of(run)
        inner.buffers = given = writable_buffers(run.buffers, inputs, self.transfers)
        return [
            # The executable knows a buffer that is also an input as that input.
            run.buffers[port.name] if port.name in given and given[port.name] is value else value
            for port, value in zip(self.interface.outputs, call(inputs, inner))
        ]

    def _departing(self, names: tuple[str, ...]) -> Call:
        with self._lock:
            if names not in self._departures:
                if len(self._departures) >= _MAX_DEPARTURES:
                    # It may be running, so it is left to the garbage collector, not closed.
                    del self._departures[next(iter(self._departures))]
                self._departures[names] = self._build(names)
            return self._departures[names][1]

    def explain(self) -> Explanation:
        return Explanation.of(self.program.entries())

    @property
    def closed(self) -> bool:
        return self._call is _closed

    def close(self) -> None:
        if self.closed:
            return
        self._call = self._build = _closed
        for program in (self.program, *(built for built, _ in self._departures.values())):
            program.close()
        self._departures.clear()
        del self.program


def _closed(*_: object) -> Any:
    raise Fail("The session is closed.")
