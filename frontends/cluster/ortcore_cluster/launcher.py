"""Real Ray nodes on this machine, which contact nothing outside it and end with their owner."""

import contextlib
import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from ortcore.errors import Fail
from ortcore.frontend import multiline
from ortcore_cluster import supervisor

LOOPBACK = "127.0.0.1"

_START_SECONDS = 180
_STOP_SECONDS = 10
# Ray's sockets lie some 70 characters below its folder, and their paths may have 103.
_LONGEST_TEMPORARY_ROOT = 16

_HEAD = {"include_dashboard": False, "no_monitor": True}
# Port 0 is any free one, so that clusters can run side by side.
_EVERY_NODE = {
    "include_log_monitor": False,
    "node_manager_port": 0,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "dashboard_agent_listen_port": 0,
}


def users_token() -> str:
    """The token that Ray would use, if there is one."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    return os.environ.get("RAY_AUTH_TOKEN") or (path.read_text().strip() if path.is_file() else "")


def _cluster_token() -> str:
    if not users_token():
        # Ray's threads may read the token at any time, even after a shutdown, so it stays.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return users_token()


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables that keep Ray's processes to themselves, with `home` as their home."""
    # Without this file the head asks the clouds' metadata services where it runs, even with
    # usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_TOKEN": _cluster_token(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


class LocalNode:
    def __init__(self, name: str, process: "subprocess.Popen[bytes]") -> None:
        self.name = name
        self.process = process
        # Ray's id for the node, as `explain()` gives it.
        self.id = ""

    def stop(self) -> None:
        if self.process.stdin and not self.process.stdin.closed:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                os.write(self.process.stdin.fileno(), b"\n")
                self.process.wait(_STOP_SECONDS)
        self.kill()

    def kill(self) -> None:
        """End all of the node's processes at once, as a power cut would."""
        if self.process.stdin and not self.process.stdin.closed:
            if self.process.poll() is None:
                supervisor.kill_descendants(self.process.pid)
            supervisor.kill_group(self.process.pid)
            self.process.kill()
            self.process.wait()
            self.process.stdin.close()


class LocalCluster:
    """The first node added is the head. Pass `address` to sessions and jobs."""

    def __init__(self) -> None:
        root = tempfile.gettempdir()
        if len(root) > _LONGEST_TEMPORARY_ROOT and os.access("/tmp", os.W_OK):
            root = "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="ort", dir=root))
        self.nodes: list[LocalNode] = []
        self.address = ""
        self._close = weakref.finalize(self, _remove, self.nodes, self.folder, os.getpid())
        # Also for other programs that are to connect.
        self.environment = quiet_environment(self.folder)

    def add_node(
        self,
        name: str | None = None,
        *,
        cpus: int | None = None,
        gpus: int | None = None,
        env: Mapping[str, str] | None = None,
        ip: str = LOOPBACK,
        wrapper: Sequence[str] = (),
    ) -> LocalNode:
        """Start a node and wait for it.

        Args:
            cpus, gpus: what the node offers; by default, all that the machine has.
            env: variables for its workers, such as ORTCORE_PLUGINS and ORTCORE_WEIGHT_BUDGET.
            ip: its address, for a node in a network namespace.
            wrapper: a command to start it with, such as `taskset -c 0` or `ip netns exec NAME`.
        """
        number = len(self.nodes)
        name = name or f"node-{number}"
        ready, log = self.folder / f"{number}.ready", self.folder / f"{number}.log"
        parameters = {
            **({"gcs_address": self.address} if self.address else _HEAD),
            **_EVERY_NODE,
            "node_name": name,
            "node_ip_address": ip,
            "temp_dir": str(self.folder),
            "num_cpus": cpus,
            "num_gpus": gpus,
        }
        command = [sys.executable, "-m", supervisor.__name__, str(ready), json.dumps(parameters)]
        environment = {**os.environ, **self.environment, **(env or {})}
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(ip != LOOPBACK))
        environment.pop("RAY_ADDRESS", None)
        with log.open("wb") as output:
            # In a session of its own, Ctrl-C reaches the owner alone, which can then tidy up.
            process = subprocess.Popen(
                [*wrapper, *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        node = LocalNode(name, process)
        self.nodes.append(node)
        try:
            _await_start(process, ready, log)
        except BaseException:
            node.kill()
            raise
        node.id, self.address = ready.read_text().split()
        return node

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _await_start(process: "subprocess.Popen[bytes]", ready: Path, log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not ready.exists():
        if process.poll() is not None or time.monotonic() > deadline:
            what = "failed" if process.returncode is not None else f"took {_START_SECONDS} s"
            ending = log.read_text(errors="replace").splitlines()[-5:]
            raise Fail(multiline(f"Starting a local Ray node {what}. Its log ends:", *ending))
        time.sleep(0.05)


def _remove(nodes: Sequence[LocalNode], folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child that is exiting.
        for node in reversed(nodes):
            node.stop()
        shutil.rmtree(folder, ignore_errors=True)
