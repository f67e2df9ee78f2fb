"""Limits on a connection that uvicorn lacks: slow clients, long headers, and their number."""

import asyncio
import math
import time
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any, cast

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ortcore_serve.options import ServerOptions

MAX_HEADER_BYTES = 32 * 1024
# Longer than the minute for which proxies and clients commonly keep an idle connection.
KEEP_ALIVE_SECONDS = 75
# A request gets the client's timeout, and a second for each of this many bytes that it has sent.
_MIN_BYTES_PER_SECOND = 16 * 1024
_MAX_PIPELINED = 128
# At the limit of connections, one that has been idle or unfinished for so long makes way.
_EVICTION_SECONDS = 2


class _Transport:
    """What uvicorn writes to. It sends a response's head and body in one system call, and stays
    open while a refused request is still arriving: a reset would destroy the answer."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.is_closing = transport.is_closing
        # Set before a head is written, if a body will follow it at once.
        self.joins_next = False
        self.is_in_body = False
        self._held = b""
        self._must_close = False

    def close(self) -> None:
        self._must_close = True
        if not self.is_in_body:
            self._transport.close()

    def end_body(self) -> None:
        self.is_in_body = False
        if self._must_close:
            self._transport.close()

    def write(self, data: bytes) -> None:
        if self.joins_next:
            self.joins_next, self._held = False, data
        elif not self.is_closing():
            self._transport.write(self._held + data)
            self._held = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    """The application finds it in `scope["state"]["connection"]`."""

    def __init__(self, *, options: ServerOptions, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.app_state = {"connection": self}
        # The task that is answering. It is cancelled if the client goes.
        self.task: asyncio.Task[Any] | None = None
        self.is_surplus = False
        self._options = options
        self._is_receiving = False
        # Bytes since the last one of a body: headers, or trailers.
        self._framing = 0
        self._since = time.monotonic()
        self._read_deadline = self._since + options.client_timeout
        self._write_deadline = math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.output = _Transport(transport)
        super().connection_made(cast(asyncio.Transport, self.output))
        if len(self.connections) <= self._options.max_connections:
            return
        others = cast(Iterable[Connection], self.connections)
        oldest = min((c for c in others if not c._is_owed_an_answer()), key=lambda c: c._since)
        if oldest._since < self._since - _EVICTION_SECONDS:
            self.connections.discard(oldest)
            oldest.transport.abort()
        elif len(self.connections) <= 2 * self._options.max_connections:
            # Its request is read and refused. Closing now would look like a crash to the client.
            self.is_surplus = True
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.app_state = {}
        if self.task:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        start = 0
        while start < len(data) and not self.transport.is_closing():
            piece = data[start : start + MAX_HEADER_BYTES - self._framing]
            start += len(piece)
            self._framing += len(piece)
            self._parse(piece)
            if self._framing >= MAX_HEADER_BYTES:
                message = f"The headers may have at most {MAX_HEADER_BYTES} bytes."
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
            elif len(self.pipeline) > _MAX_PIPELINED:
                self.transport.abort()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.scope["method"] == "CONNECT":
                    break
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        self._refuse(HTTPStatus.BAD_REQUEST, "The request is not valid HTTP/1.1.")

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting on a request that `_parse` will read again."""
        return True

    def _head_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 by default, and the parser skips such a request's body."""
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving, self._since = True, time.monotonic()
        self._read_deadline = self._since + self._options.client_timeout

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self.output.is_in_body = True

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._framing = 0
        if not self.cycle.response_complete:
            earned = self._read_deadline + len(body) / _MIN_BYTES_PER_SECOND
            self._read_deadline = min(earned, time.monotonic() + self._options.client_timeout)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self.output.end_body()
        self._is_receiving, self._framing = False, 0
        self._read_deadline = time.monotonic() + KEEP_ALIVE_SECONDS

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_receiving:
            self._since = time.monotonic()
            self._read_deadline = self._since + KEEP_ALIVE_SECONDS

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline = time.monotonic() + self._options.client_timeout

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_deadline = math.inf

    def close_if_late(self, now: float) -> None:
        if now > self._write_deadline:
            self.transport.abort()
        elif now > self._read_deadline and not self._is_owed_an_answer():
            is_answered = self.cycle and self.cycle.more_body and self.cycle.response_started
            if self._is_receiving and not is_answered:
                self._refuse(HTTPStatus.REQUEST_TIMEOUT, "The request arrived too slowly.")
            self.transport.abort()

    def _is_owed_an_answer(self) -> bool:
        return self.task is not None and (not self._is_receiving or bool(self.pipeline))

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        if self.transport.is_closing():
            return
        body = orjson.dumps({"error": message})
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.output.joins_next = self.output.is_in_body = False
        self.output.write(head.encode() + body)
        self.output.close()
