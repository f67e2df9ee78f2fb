"""The parent of one local Ray node: `python -m ortcore_cluster.supervisor READY PARAMETERS`.

It starts the node, and writes its id and the cluster's address to the file READY. When its
standard input has data or closes, which happens however its owner ends, it kills the node.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

_EXIT_SECONDS = 10


def kill_descendants(pid: int) -> None:
    """Ray's workers leave their process group, so the tree is walked instead."""
    with contextlib.suppress(psutil.NoSuchProcess):
        _kill(psutil.Process(pid).children(recursive=True))


def _kill(processes: list[psutil.Process]) -> None:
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


def _end_with_owner(folder: str | None) -> None:
    os.read(sys.stdin.fileno(), 1)
    # From the leaves up, so that each process is reaped by its parent and leaves no zombie.
    children = psutil.Process().children()
    for child in children:
        kill_descendants(child.pid)
    kill_descendants(os.getpid())
    psutil.wait_procs(children, _EXIT_SECONDS)
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    kill_group(os.getpid())
    os._exit(0)


def main(ready: Path, parameters: dict[str, Any]) -> None:
    is_head = "gcs_address" not in parameters
    folder = parameters["temp_dir"] if is_head else None
    watcher = threading.Thread(target=_end_with_owner, args=[folder], daemon=True)
    watcher.start()
    # What ray.cluster_utils does too: `ray start` will not join a cluster on loopback.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    node = Node(RayParams(**parameters), head=is_head, shutdown_at_exit=False, spawn_reaper=False)
    partial = ready.with_suffix(".partial")
    partial.write_text(f"{node.node_id} {node.gcs_address}")
    partial.replace(ready)
    watcher.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
