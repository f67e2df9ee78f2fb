"""Running the application on uvicorn."""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from typing import Any, cast

import uvicorn

from ortcore_serve.rest.app import Application
from ortcore_serve.rest.connection import KEEP_ALIVE_SECONDS, Connection
from ortcore_serve.service import Service

_SWEEP_SECONDS = 0.5


class HttpListener(uvicorn.Server):
    def __init__(self, service: Service, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            Application(service),
            http=cast(Any, functools.partial(Connection, options=service.options)),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The server has its own handlers, which stop gRPC too."""
        yield

    async def run_on(self, listening: socket.socket) -> None:
        """Until `should_exit` is set, and then until every accepted request has been answered."""
        sweeper = asyncio.create_task(self._close_late_connections())
        try:
            await self.serve([listening])
        finally:
            sweeper.cancel()

    async def _close_late_connections(self) -> None:
        while True:
            # Deadlines are judged as of before the sleep, so that the server has since read what
            # had arrived by then, even if it was the one that stalled.
            now = time.monotonic()
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in cast(Iterable[Connection], list(self.server_state.connections)):
                connection.close_if_late(now)
