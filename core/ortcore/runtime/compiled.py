"""A partition that its provider has compiled, with a fallback for the calls that it declines."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ortcore.contract import errors
from ortcore.contract.errors import Declined, Fail, FallbackWarning, bug_behind, warn
from ortcore.contract.executable import Executable, RunContext
from ortcore.contract.memory import Device
from ortcore.contract.plan import DeclinedEntry, PartitionEntry
from ortcore.contract.provider import Partition, Provider
from ortcore.contract.types import Value
from ortcore.runtime.stage import Entry, Stage

# Reasons may quote values, so there can be any number of them.
_MAX_REASONS = 4


class CompiledStage(Stage):
    """`build_fallback` plans the partition on other providers; it is called at the first need.

    Where fallback is not `allowed`, that plan still runs, so that bad input is reported with the
    node that it breaks.
    """

    def __init__(
        self,
        executable: Executable,
        device: Device,
        entry: PartitionEntry,
        build_fallback: Callable[[], Stage],
        *,
        allowed: bool,
    ) -> None:
        self.executable = executable
        self.device = device
        self.entry = entry
        self.input_devices = executable.input_devices or [device] * len(entry.inputs)
        self._call = executable.__call__
        self._build_fallback = build_fallback
        self._allowed = allowed
        self._fallback: Stage | None = None
        self._reasons: list[str] = []
        self._declined_calls = 0
        self._has_answered = False
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        try:
            outputs = self._call(inputs, run)
        except Declined as error:
            # Not the error itself, whose traceback would keep the call's tensors alive.
            reason, bug = str(error), bug_behind(error)
        else:
            self._has_answered = True
            return outputs
        return self._fall_back(reason, bug, inputs, run)

    def _fall_back(
        self, reason: str, bug: BaseException | None, inputs: Sequence[Value], run: RunContext
    ) -> Sequence[Value]:
        first = self.entry.nodes[0]
        message = (
            f"{self.entry.provider} declined a call to the partition that starts at "
            f"{first.op_type} node {first.name!r}: {reason.rstrip('.')}."
        )
        with self._lock:
            try:
                self._fallback = self._fallback or self._build_fallback()
            except errors.NotImplemented as error:
                raise Fail(f"{message} {error}") from bug
        outputs = self._fallback(inputs, run)
        if not self._allowed:
            raise Fail(
                f"{message} Fallback is disabled by session.disable_cpu_ep_fallback."
            ) from bug
        with self._lock:
            self._declined_calls += 1
            is_new = reason not in self._reasons and len(self._reasons) < _MAX_REASONS
            if is_new:
                self._reasons.append(reason)
        if is_new:
            warn(f"{message} Such calls run on the next provider.", FallbackWarning, cause=bug)
        return outputs

    def entries(self) -> Iterator[Entry]:
        if self._fallback and self._declined_calls and not self._has_answered:
            yield from map(self._taken_over, self._fallback.entries())
        else:
            notes = list(self.executable.notes)
            if self._declined_calls:
                notes.append(f"calls declined and run on later providers: {self._declined_calls}")
            yield replace(self.entry, notes=notes)
        first = self.entry.nodes[0]
        for reason in self._reasons:
            yield DeclinedEntry(first.name, first.op_type, self.entry.provider, reason, "call")

    def _taken_over(self, entry: Entry) -> Entry:
        if not isinstance(entry, PartitionEntry):
            return entry
        note = f"compiled on {self.entry.provider}, which has declined every call so far"
        return replace(entry, notes=[*entry.notes, note])

    def children(self) -> list[Stage]:
        return [self._fallback] if self._fallback else []

    def weight_bytes(self) -> Counter[str]:
        return Counter({str(self.device): self.entry.weight_bytes})

    def settle(self) -> None:
        super().settle()
        self.executable.settle()

    def close(self) -> None:
        super().close()
        self.executable.close()


class PlannedStage(Stage):
    """A partition of a session that only plans, for a report or a build machine."""

    def __init__(self, provider: Provider, part: Partition, entry: PartitionEntry) -> None:
        self.provider = provider
        self.part = part
        self.entry = entry

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        raise Fail("This session was planned but not compiled, so it cannot run.")

    def entries(self) -> Iterator[Entry]:
        yield self.entry
