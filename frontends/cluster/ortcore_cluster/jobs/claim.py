"""One job at a time in an output folder, on a store that has no locks too."""

import contextlib
import json
import secrets
import socket
from collections.abc import Iterator

import filelock
import psutil

from ortcore.errors import Fail
from ortcore_cluster.jobs.storage import Location

# Arrow, Spark and pandas all pass over names that start with an underscore.
_LOCK, _PARTIAL, _OWNER = "_lock", "_partial", "owner"


class Claim:
    """A run has a staging folder of its own, and removes those of earlier runs.

    So a worker of an earlier run writes to no place that counts. On a store, a driver that was
    taken for dead finds its folder gone, and stops.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.staging = folder / _PARTIAL / secrets.token_hex(8)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        partial = self._folder / _PARTIAL
        with contextlib.ExitStack() as stack:
            self._folder.make_folder()
            if self._folder.is_local:
                lock = filelock.FileLock((self._folder / _LOCK).path)
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    raise self._taken() from None
            elif any(_is_alive(partial.at(entry.path) / _OWNER) for entry in partial.entries()):
                raise self._taken()
            partial.delete()
            stack.callback(self._release)
            self.staging.make_folder()
            (self.staging / _OWNER).write(json.dumps(_owner(psutil.Process())).encode())
            yield

    def _release(self) -> None:
        # What is left over is hidden, and the next run removes it.
        with contextlib.suppress(OSError):
            if self._folder.is_local or (self.staging / _OWNER).exists():
                (self._folder / _PARTIAL).delete()

    def check(self) -> None:
        if not (self.staging / _OWNER).exists():
            raise Fail(f"Another job has taken over {str(self._folder)!r}, or it was deleted.")

    def _taken(self) -> Fail:
        return Fail(f"Another job is writing to {str(self._folder)!r}.")


def _owner(process: psutil.Process) -> dict[str, object]:
    return {"host": socket.gethostname(), "pid": process.pid, "since": round(process.create_time())}


def _is_alive(file: Location) -> bool:
    """Only a process of this machine can be known to be."""
    with contextlib.suppress(OSError, ValueError, KeyError, psutil.Error):
        owner = json.loads(file.read())
        process = psutil.Process(owner["pid"])
        return owner == _owner(process) and process.status() != psutil.STATUS_ZOMBIE
    return False
