"""Which providers a forked process has lost: threads and device handles stay in the parent."""

import functools
import os
import sys
import threading
from collections.abc import Callable

from ortcore.contract.provider import Provider

_started: set[type[Provider]] = set()
_lost: set[type[Provider]] = set()


def on_fork(*, child: Callable[[], object], before: Callable[[], object] = lambda: None) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=child)


def note_started(kind: type[Provider]) -> None:
    if not kind.fork_safe:
        _started.add(kind)


def why_lost(kind: type[Provider]) -> str | None:
    if kind not in _lost:
        return None
    return (
        "it was in use when this process was forked, and does not survive a fork. Start workers "
        "with multiprocessing's 'spawn' or 'forkserver' method, or fork before the first session."
    )


def renew_property_locks() -> None:
    """Before Python 3.12 each `cached_property` has a lock, which another thread may have held."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("ortcore")]
    classes = {kind for m in modules for kind in vars(m).values() if isinstance(kind, type)}
    for member in (member for kind in classes for member in vars(kind).values()):
        if isinstance(member, functools.cached_property) and hasattr(member, "lock"):
            member.lock = threading.RLock()


on_fork(child=lambda: _lost.update(_started))
