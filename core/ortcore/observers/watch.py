"""Attaching an observer to each call of a program."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from ortcore.memory import Value
from ortcore.provider import Observer, RunContext, Span

Call: TypeAlias = Callable[[Sequence[Value], RunContext], Sequence[Value]]


class _Both:
    def __init__(self, first: Observer, second: Observer) -> None:
        self._observers = first, second

    def record(self, span: Span) -> None:
        for observer in self._observers:
            observer.record(span)


class _WatchedRun(RunContext):
    """A view of the caller's context, which concurrent runs may share and so must not change."""

    __slots__ = ("_shared",)

    def __init__(self, shared: RunContext, observer: Observer) -> None:
        self._shared = shared
        self.config = shared.config
        self.observer = _Both(shared.observer, observer) if shared.observer else observer

    @property
    def terminate(self) -> bool:
        return self._shared.terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._shared.terminate = value


def watched(
    call: Call, begin: Callable[[Sequence[Value]], AbstractContextManager[Observer | None]]
) -> Call:
    """`begin(inputs)` encloses each call, and gives its observer or None."""

    def watched_call(inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        with begin(inputs) as observer:
            return call(inputs, _WatchedRun(run, observer) if observer else run)

    return watched_call
