"""Attaching an observer to each call of a program."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from ortcore.contract.memory import Value
from ortcore.contract.provider import LinkedRun, Observer, RunContext, Span

Call: TypeAlias = Callable[[Sequence[Value], RunContext], Sequence[Value]]


class _Both:
    def __init__(self, first: Observer, second: Observer) -> None:
        self._observers = first, second

    def record(self, span: Span) -> None:
        for observer in self._observers:
            observer.record(span)


def watched(
    call: Call, begin: Callable[[Sequence[Value]], AbstractContextManager[Observer | None]]
) -> Call:
    """`begin(inputs)` encloses each call, and gives its observer or None."""

    def watched_call(inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        with begin(inputs) as observer:
            if observer:
                # Concurrent runs may share the caller's context, so it must not change.
                both = _Both(run.observer, observer) if run.observer else observer
                run = LinkedRun(run, both, run.config)
            return call(inputs, run)

    return watched_call
