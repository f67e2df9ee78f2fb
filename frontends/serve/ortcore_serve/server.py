"""The server's life: listening, loading the models, and stopping on a signal."""

import asyncio
import contextlib
import gc
import ipaddress
import os
import signal
import socket
import ssl
import sys
from typing import Any

from uvicorn.loops.auto import auto_loop_factory

from ortcore.errors import Fail, InvalidArgument
from ortcore_serve.access import Guard
from ortcore_serve.calls import Ledger
from ortcore_serve.log import JsonLog, logger
from ortcore_serve.models.repository import Repository
from ortcore_serve.options import ServerOptions, Started
from ortcore_serve.rest.listener import HttpListener
from ortcore_serve.rpc.listener import GrpcListener
from ortcore_serve.service import Service

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(options: ServerOptions, on_start: Started) -> None:
    # Ray's handler would print a stack on SIGTERM, and replace the server's when it disconnects.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    # While a thread loads a model, the event loop waits this long after each system call.
    sys.setswitchinterval(0.0005)
    log = JsonLog()
    with log.installed(), asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(_Server(options, log).run(on_start))


class _Server:
    def __init__(self, options: ServerOptions, log: JsonLog) -> None:
        self._options = options
        self._family, self._address = _resolve(options.host)
        is_loopback = ipaddress.ip_address(self._address).is_loopback
        guard = Guard(options, is_loopback=is_loopback)
        self._tls = _tls_context(options)
        self._repository = Repository(options)
        self._service = Service(self._repository, Ledger(options, log), guard)
        self._stop = asyncio.Event()
        if options.token and options.no_auth:
            logger.warning("--no-auth has no effect, since ORTCORE_TOKEN is set.")
        if options.token and not (is_loopback or self._tls):
            logger.warning("Without --tls-cert, anyone on the way can read the token.")

    async def run(self, on_start: Started) -> None:
        _allow_more_files(4 * self._options.max_connections)
        host = f"[{self._address}]" if self._family == socket.AF_INET6 else self._address
        async with contextlib.AsyncExitStack() as stack:
            listening = stack.enter_context(self._listen())
            http, grpc = HttpListener(self._service, self._tls), GrpcListener(self._service)
            scheme = "https" if self._tls else "http"
            addresses = {
                "http": f"{scheme}://{host}:{listening.getsockname()[1]}",
                "grpc": f"{host}:{await grpc.start(host)}",
            }
            serving = asyncio.create_task(http.run_on(listening))
            stack.push_async_callback(self._shut_down, http, serving, grpc)
            self._handle_signals()
            logger.info("Listening on %(http)s, and for gRPC on %(grpc)s.", addresses)
            gc.freeze()  # A collection stalls every request, and need not visit the modules.
            loading = asyncio.create_task(self._load(on_start, addresses))
            stopping = asyncio.create_task(self._stop.wait())
            for first in asyncio.as_completed([loading, stopping]):
                await first
                if stopping.done():
                    break

    async def _load(self, on_start: Started, addresses: dict[str, str]) -> None:
        await self._repository.start()
        models: list[dict[str, Any]] = await self._repository.index(only_ready=False)
        if self._stop.is_set():
            return
        for entry in models:
            if entry["state"] == "READY":
                entry["batching"] = self._repository.find(entry["name"], entry["version"]).batching
        on_start({**addresses, "models": models})

    async def _shut_down(
        self, http: HttpListener, serving: asyncio.Task[None], grpc: GrpcListener
    ) -> None:
        self._repository.is_stopping = http.should_exit = True
        await asyncio.gather(serving, grpc.stop())
        await self._repository.close()

    def _listen(self) -> socket.socket:
        place = self._address, self._options.http_port
        try:
            return socket.create_server(place, family=self._family, dualstack_ipv6=place[0] == "::")
        except OSError as error:
            raise Fail(f"Cannot listen for HTTP: {error.strerror}. See --http-port.") from None

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()

        def stop(*_: object) -> None:
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            logger.info("Finishing the accepted requests. Another signal stops at once.")
            loop.call_soon_threadsafe(self._stop.set)

        for number in _SIGNALS:
            signal.signal(number, stop)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """One address, IPv4 if there is one. What is checked is then what is listened on."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"The host {host!r} has no address: {error}.") from None
    family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(place[0])


def _tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if options.tls_cert is None and options.tls_key is None:
        return None
    if not (options.tls_cert and options.tls_key):
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
    except OSError as error:
        raise InvalidArgument(
            f"{options.tls_cert!r} and {options.tls_key!r} must be a certificate and its "
            f"unencrypted key, as PEM files: {error}."
        ) from None
    return context


def _allow_more_files(wanted: int) -> None:
    """The usual soft limit, 1,024 or 256, is below the limit on connections."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (hard if 0 <= hard < wanted else wanted, hard)
            )
