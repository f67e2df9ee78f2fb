"""The parent of one local Ray node: `python -m ortcore.cluster.supervisor READY FOLDER ARGS...`.

It runs `ray start ARGS` and creates the file READY. When its standard input closes, which happens
however its owner ends, it kills the node and removes FOLDER, if that is not empty text.
"""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

_EXIT_SECONDS = 10


def kill_descendants(pid: int) -> None:
    """Ray's workers leave their process group, so the tree is walked instead."""
    try:
        processes = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def kill_group(leader: int) -> None:
    """Catches what was being started while the tree was walked."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _end_with_owner(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    kill_descendants(os.getpid())
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    kill_group(os.getpid())
    os._exit(0)


def main(ready: str, folder: str, *arguments: str) -> None:
    watcher = threading.Thread(target=_end_with_owner, args=[folder], daemon=True)
    watcher.start()
    from ray.scripts.scripts import cli

    cli.main(["start", *arguments], standalone_mode=False)
    Path(ready).touch()
    watcher.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
