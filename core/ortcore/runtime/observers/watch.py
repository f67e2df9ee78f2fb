"""Attaching an observer to each call of a program."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ortcore.contract.executable import LinkedRun, Observer, RunContext, Span
from ortcore.contract.types import Value
from ortcore.runtime.stage import Call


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
                run = LinkedRun.copy_of(run)
                run.observer = _Both(run.observer, observer) if run.observer else observer
            return call(inputs, run)

    return watched_call
