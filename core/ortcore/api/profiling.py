"""A session's profile, which is written when it is ended or when the session goes."""

import contextlib
import os
import threading
import weakref

from ortcore.api.options import SessionOptions
from ortcore.runtime.observers.trace import Profiler


class Profile:
    def __init__(self, prefix: str) -> None:
        self.profiler = Profiler()
        self._prefix = prefix
        self._path = ""
        self._pid = os.getpid()
        self._ending = threading.Lock()

    def write_when_dropped(self) -> None:
        weakref.finalize(self, _write_if_open, self.profiler, self._prefix, self._pid)

    def end(self) -> str:
        with self._ending:
            self._path = _write_if_open(self.profiler, self._prefix, self._pid) or self._path
            return self._path


def profile_for(options: SessionOptions) -> Profile | None:
    return Profile(options.profile_file_prefix) if options.enable_profiling else None


def timing(profile: Profile | None, name: str) -> contextlib.AbstractContextManager[None]:
    return profile.profiler.timing(name) if profile else contextlib.nullcontext()


def _write_if_open(profiler: Profiler, prefix: str, pid: int) -> str:
    # A forked child inherits the events, but they are its parent's to write.
    return profiler.finish(prefix) if profiler.active and pid == os.getpid() else ""
