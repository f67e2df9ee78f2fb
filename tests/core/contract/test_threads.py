import functools
import threading

import pytest

from ortcore.plugin import side_by_side


def test_calls_overlap_and_keep_their_places():
    barrier = threading.Barrier(3, timeout=60)

    def meet(number):
        barrier.wait()
        return number

    assert side_by_side([functools.partial(meet, n) for n in range(6)], 3) == [*range(6)]


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_on_any_thread_is_raised(failing):
    barrier = threading.Barrier(2, timeout=60)

    def meet(number):
        barrier.wait()
        return 1 / (number - failing)

    with pytest.raises(ZeroDivisionError):
        side_by_side([functools.partial(meet, n) for n in range(2)], 2)


def test_without_threads_the_caller_does_all(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert side_by_side([threading.get_ident] * 3, 3) == [threading.get_ident()] * 3
