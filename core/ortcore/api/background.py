"""The threads of `run_async`, which all sessions share."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable
from typing import Any

from ortcore.runtime import forks

Callback = Callable[[list[Any], Any, str], object]


@functools.cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(thread_name_prefix="ortcore")


forks.on_fork(child=_pool.cache_clear)


def submit(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    _pool().submit(_run_and_report, run, callback, user_data)


def _run_and_report(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    try:
        outputs, problem = run(), ""
    except Exception as error:
        outputs, problem = [], str(error) or type(error).__name__
    try:
        callback(outputs, user_data, problem)
    except Exception:
        logging.getLogger("ortcore").exception("The callback of run_async failed.")
