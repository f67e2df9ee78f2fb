"""The protocol's URLs, as an ASGI application."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeAlias

import orjson
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from ortcore_serve import metrics
from ortcore_serve.calls import SMALL_BYTES, Call
from ortcore_serve.errors import (
    NotFound,
    RequestError,
    Unauthenticated,
    Unavailable,
    WrongMethod,
    quoted,
)
from ortcore_serve.rest import bodies, codec
from ortcore_serve.service import Service

_JSON, _BINARY = b"application/json", b"application/octet-stream"
_JSON_LENGTH = b"inference-header-content-length"
_PROBES = ("/v2/health/live", "/v2/health/ready")
# A long body goes out in pieces, each once the client has taken the last.
_PIECE_BYTES = 256 * 1024
_PEEK_BYTES = 4096
_ERROR_HEADERS = {
    Unauthenticated.status: [(b"www-authenticate", b"Bearer")],
    Unavailable.status: [(b"retry-after", b"1")],
}


@dataclass(slots=True)
class _Asked:
    call: Call
    headers: dict[bytes, bytes]
    receive: Receive
    name: str = ""
    version: str = ""


class _Reply:
    __slots__ = ("body", "headers", "status")

    def __init__(self, body: bytes, kind: bytes = _JSON, status: int = HTTPStatus.OK) -> None:
        self.body, self.status = body, status
        self.headers = [(b"content-type", kind)]


_Handler: TypeAlias = Callable[[_Asked], Awaitable[_Reply]]


class Application:
    """Starlette's requests and responses would cost more than a small model's whole call."""

    def __init__(self, service: Service) -> None:
        self._service, self._options = service, service.options
        self._metrics = metrics.Metrics(service.repository, service.ledger)
        routes: list[tuple[str, str, _Handler]] = [
            *_for_model("POST", "/infer", self._infer),
            ("GET", "/v2/health/live", self._live),
            ("GET", "/v2/health/ready", self._ready),
            ("GET", "/metrics", self._scrape),
            ("GET", "/v2", _describing(lambda *_: service.server_metadata())),
            ("GET", "/v2/models/stats", _describing(service.model_statistics)),
            *_for_model("GET", "", _describing(service.model_metadata)),
            *_for_model("GET", "/ready", self._model_ready),
            *_for_model("GET", "/config", _describing(service.model_config)),
            *_for_model("GET", "/stats", _describing(service.model_statistics)),
            ("POST", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/{name}/load", self._load),
            ("POST", "/v2/repository/models/{name}/unload", self._unload),
        ]
        self._routes = [(compile_path(path)[0], method, each) for method, path, each in routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"]["connection"]
        if connection.transport.is_closing():
            await receive()  # Tells uvicorn that no response is missing.
            return
        call = Call(self._service.ledger, "http", scope["path"])
        connection.task = task = asyncio.current_task()
        try:
            reply = await self._answer(_Asked(call, dict(scope["headers"]), receive), scope)
            call.hold_accepted(len(reply.body))
            connection.output.joins_next = scope["method"] != "HEAD"
            await _send(reply, send)
        except asyncio.CancelledError:
            call.abandoned()
        finally:
            if connection.task is task:
                connection.task = None
            call.end()

    async def _answer(self, asked: _Asked, scope: Scope) -> _Reply:
        call, headers = asked.call, asked.headers
        is_surplus = scope["state"]["connection"].is_surplus
        try:
            call.name(headers.get(b"x-request-id", b"").decode("latin-1"))
            if is_surplus:
                raise Unavailable("The server has too many connections. Try again later.")
            self._service.guard.check(headers, is_probe=scope["path"] in _PROBES)
            reply = await self._route(asked, scope["method"], scope["path"])(asked)
            is_long = len(reply.body) >= bodies.MIN_COMPRESSED_BYTES
            if is_long and (encoding := bodies.accepted_encoding(headers)):
                size = len(reply.body)
                reply.body = await call.convert(size, bodies.compress, reply.body, encoding)
                reply.headers.append((b"content-encoding", encoding))
        except Exception as error:
            told = call.failed(error)
            reply = _Reply(orjson.dumps({"error": str(told)}), status=told.status)
            reply.headers += _ERROR_HEADERS.get(told.status, ())
            # A client that expects "100 Continue" may or may not go on to send the body.
            if is_surplus or b"expect" in headers:
                reply.headers.append((b"connection", b"close"))
        return reply

    def _route(self, asked: _Asked, method: str, path: str) -> _Handler:
        for pattern, wanted, handler in self._routes:
            if match := pattern.fullmatch(path.removesuffix("/")):
                if method != wanted and (method, wanted) != ("HEAD", "GET"):
                    raise WrongMethod(f"This URL takes {wanted}.")
                found = match.groupdict()
                asked.name, asked.version = found.get("name", ""), found.get("version", "")
                return handler
        raise NotFound(f"There is nothing at {quoted(path)}.")

    async def _infer(self, asked: _Asked) -> _Reply:
        call, service, options = asked.call, self._service, self._options
        json_length = bodies.number_header(asked.headers, _JSON_LENGTH)
        try:
            service.admit(call, asked.name, asked.version)
        except RequestError:
            await self._find_id(asked, json_length)
            raise
        body = await bodies.read_body(call, asked.headers, asked.receive, options.max_request_bytes)
        request, choice = await call.convert(
            len(body), codec.decode_request, body, json_length, options
        )
        del body
        response = await service.infer(call, asked.name, asked.version, request)
        encoded, json_length = await call.convert(
            response.size, codec.encode_response, response, choice, options
        )
        if json_length is None:
            return _Reply(encoded)
        reply = _Reply(encoded, _BINARY)
        reply.headers.append((_JSON_LENGTH, b"%d" % json_length))
        return reply

    async def _find_id(self, asked: _Asked, json_length: int | None) -> None:
        """A refused request is logged under its own id, if that is cheap to read."""
        if b"content-encoding" not in asked.headers:
            with contextlib.suppress(RequestError):
                body = await bodies.read_body(asked.call, asked.headers, asked.receive, _PEEK_BYTES)
                header = codec.parse_object(body[:json_length], self._options)
                asked.call.name(codec.member(header, "id", str, ""))

    async def _live(self, _: _Asked) -> _Reply:
        return _health({"live": True}, is_true=True)

    async def _ready(self, _: _Asked) -> _Reply:
        is_ready = self._service.repository.is_ready
        return _health({"ready": is_ready}, is_true=is_ready)

    async def _model_ready(self, asked: _Asked) -> _Reply:
        with contextlib.suppress(Unavailable):
            self._service.repository.find(asked.name, asked.version)
        is_ready = self._service.model_ready(asked.name, asked.version)
        return _health({"name": asked.name, "ready": is_ready}, is_true=is_ready)

    async def _scrape(self, _: _Asked) -> _Reply:
        return _Reply(self._metrics.text(), metrics.CONTENT_TYPE.encode())

    async def _index(self, asked: _Asked) -> _Reply:
        only_ready = codec.member(await self._arguments(asked), "ready", bool, False)
        return _Reply(orjson.dumps(await self._service.repository.index(only_ready=only_ready)))

    async def _load(self, asked: _Asked) -> _Reply:
        parameters = codec.member(await self._arguments(asked), "parameters", dict, {})
        await self._service.load(asked.name, parameters)
        return _Reply(b"{}")

    async def _unload(self, asked: _Asked) -> _Reply:
        await self._arguments(asked)
        await self._service.repository.unload(asked.name)
        return _Reply(b"{}")

    async def _arguments(self, asked: _Asked) -> dict[str, Any]:
        body = await bodies.read_body(asked.call, asked.headers, asked.receive, SMALL_BYTES)
        return codec.parse_object(body, self._options) if body else {}


def _for_model(method: str, ending: str, handler: _Handler) -> list[tuple[str, str, _Handler]]:
    stems = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
    return [(method, stem + ending, handler) for stem in stems]


def _describing(describe: Callable[[str, str], Any]) -> _Handler:
    async def handler(asked: _Asked) -> _Reply:
        return _Reply(orjson.dumps(describe(asked.name, asked.version)))

    return handler


def _health(answer: dict[str, Any], *, is_true: bool) -> _Reply:
    """The protocol says "false" with a status in the 400s."""
    status = HTTPStatus.OK if is_true else HTTPStatus.BAD_REQUEST
    return _Reply(orjson.dumps(answer), status=status)


async def _send(reply: _Reply, send: Send) -> None:
    body = reply.body
    headers = [*reply.headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    for start in range(0, len(body) or 1, _PIECE_BYTES):
        end = start + _PIECE_BYTES
        more = end < len(body)
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more})
