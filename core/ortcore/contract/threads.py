"""Slow calls that release the GIL, side by side."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any


def side_by_side(calls: Sequence[Callable[[], Any]], threads: int) -> list[Any]:
    """Each call's result. They start in order, on the calling thread and on new ones.

    `concurrent.futures` cannot serve: it refuses all work once the main thread has ended.
    """
    waiting, results = deque(enumerate(calls)), [None] * len(calls)

    def work() -> None:
        while True:
            try:
                position, call = waiting.popleft()
            except IndexError:
                return
            results[position] = call()

    def help_out() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    errors: list[Exception] = []
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # The system may allow no more threads.
            for _ in range(min(threads, len(calls)) - 1):
                (helper := threading.Thread(target=help_out, name="ortcore-helper")).start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return results
