"""Starting the servers, on loopback."""

import contextlib
import http.client
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    http: int
    grpc: int

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.http)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()


def ours(files):
    def command(http, grpc):
        ports = ["--http-port", http, "--grpc-port", grpc]
        return [sys.executable, "-m", "ortcore", "serve", *ports]

    return _running(command, files)


def kserve(python, files):
    script = Path(__file__).with_name("kserve_peer.py")
    return _running(lambda http, grpc: [python, "-I", script, http, grpc], files)


@contextlib.contextmanager
def _running(command, files):
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        ports = [each.getsockname()[1] for each in free]
    arguments = [*map(str, command(*ports)), *(f"{name}={path}" for name, path in files.items())]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            server = Server(psutil.Process(child.pid), *ports)
            while not _is_ready(server):
                if child.poll() is not None:
                    sys.exit(f"This failed: {subprocess.list2cmdline(arguments)}")
                time.sleep(0.1)
            yield server
        finally:
            child.kill()


def _is_ready(server):
    with contextlib.suppress(OSError):
        return server.get("/v2/health/ready")[0] == 200
    return False
