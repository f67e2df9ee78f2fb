"""This process's one connection to Ray, which its sessions and jobs share."""

import atexit
import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader

from ortcore.errors import Fail, InvalidArgument
from ortcore_cluster.launcher import LOOPBACK, LocalCluster, users_token

ADDRESS_VARIABLE = "RAY_ADDRESS"
_CONNECT_SECONDS = 10

_lock = threading.RLock()
_users = 0
# Undoes what the first user set up. Empty where the program initialised Ray itself.
_teardown = contextlib.ExitStack()


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect to `address`.

    With None, use the Ray already initialised, or the one in RAY_ADDRESS, or start a private one.
    """
    global _users
    with _lock:
        if ray.is_initialized():
            _check_same_cluster(address)
        else:
            with contextlib.ExitStack() as stack:
                address = address or os.environ.get(ADDRESS_VARIABLE) or "local"
                if address == "local":
                    cluster = stack.enter_context(LocalCluster())
                    cluster.add_node("local")
                    address = cluster.address
                stack.callback(ray.shutdown)
                _connect(address)
                # At exit too, this process must disconnect before its private cluster ends.
                atexit.register(_disconnect, os.getpid())
                _teardown.push(stack.pop_all())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _teardown.close()


def _disconnect(owner: int) -> None:
    if os.getpid() == owner:
        _teardown.close()


def _endpoint(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname.replace("localhost", LOOPBACK), parts.port
    origin = f" in {ADDRESS_VARIABLE}" if address == os.environ.get(ADDRESS_VARIABLE) else ""
    raise InvalidArgument(f"The Ray address {address!r}{origin} must be HOST:PORT or 'auto'.")


def _check_same_cluster(address: str | None) -> None:
    if address in (None, "auto", "local"):
        return
    current = ray.get_runtime_context().gcs_address
    (host, port), (current_host, current_port) = _endpoint(str(address)), _endpoint(current)
    with contextlib.suppress(OSError):
        host = socket.gethostbyname(host)
    if port != current_port or (host != current_host and LOOPBACK not in (host, current_host)):
        raise InvalidArgument(
            f"This process is connected to the Ray cluster at {current}, so it cannot use "
            f"{address} too. Close its sessions, or call ray.shutdown(), first."
        )


def _connect(address: str) -> None:
    endpoint = None if address == "auto" else _endpoint(address)
    if endpoint:
        # Ray itself would go on trying for many minutes.
        try:
            socket.create_connection(endpoint, _CONNECT_SECONDS).close()
        except OSError as error:
            raise Fail(f"No Ray cluster answers at {address}: {error}.") from None
    _reload_token()
    try:
        with _as_local() if endpoint and endpoint[0] == LOOPBACK else contextlib.nullcontext():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise Fail(
            f"The Ray cluster at {address} needs its token, and this process has none or another. "
            "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head."
        ) from None
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        raise Fail(
            f"Could not join the Ray cluster at {address}: {error.__cause__ or error}. "
            "The driver's machine must be a node of it: `ray start --address=... --num-cpus=0`."
        ) from None


def _reload_token() -> None:
    """Ray keeps the first token that it read, and aborts if it looks again and finds none."""
    if users_token():
        AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _as_local() -> Iterator[None]:
    """Keep Ray on loopback, and from uploading the working folder under `uv run`.

    Ray reads the environment variables for these only at import, so its constants are patched.
    """
    before = ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before
