"""The protocol's methods, on `grpc.aio`."""

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from ortcore.errors import Fail
from ortcore_serve.calls import SMALL_BYTES, Call
from ortcore_serve.errors import RequestError, TooLarge, TooSlow
from ortcore_serve.rpc import codec
from ortcore_serve.rpc.messages import SERVICE, message_class
from ortcore_serve.service import Service

_Answer: TypeAlias = Callable[[Call, bytes], Awaitable[bytes]]

_PROBES = ("ServerLive", "ServerReady")
# gRPC tells a message's size only once it has arrived, so few are received at once. One that is
# slow to come gives up its turn, so that stalled clients cannot keep others out.
_RECEIVED_AT_ONCE = 16
_TURN_SECONDS = 0.5
_IDLE_MS, _PING_MS = 300_000, 60_000
# Clients drop a status whose text, once escaped, passes 8 KiB.
_MAX_DETAILS = 600
_FOREVER_SECONDS = 10**7


class GrpcListener:
    """Every method is declared as taking a stream, which is the same on the wire. The handler then
    runs before the message is received, and can refuse it or limit its time."""

    def __init__(self, service: Service) -> None:
        self._service, self._options = service, service.options
        self._turns = asyncio.Semaphore(_RECEIVED_AT_ONCE)
        self._stopping = asyncio.get_running_loop().create_future()
        self._unanswered = 0
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_news)
        answers: dict[str, _Answer] = {
            name: functools.partial(self._simple_answer, name, operation)
            for name, operation in _operations(service).items()
        }
        answers["ModelInfer"] = self._infer
        handlers = {
            name: grpc.stream_unary_rpc_method_handler(functools.partial(self._once, name, answer))
            for name, answer in answers.items()
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
            options=list(self._settings().items()),
            maximum_concurrent_rpcs=self._options.max_connections,
        )

    def _settings(self) -> dict[str, int]:
        options = self._options
        return {
            # Otherwise a second server would share the port, and get some of the requests.
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": options.max_request_bytes,
            "grpc.max_allowed_incoming_connections": options.max_connections,
            "grpc.server.max_pending_requests": options.max_connections,
            "grpc.server.max_pending_requests_hard_limit": 2 * options.max_connections,
            "grpc.server_handshake_timeout_ms": int(1000 * options.client_timeout),
            "grpc.max_connection_idle_ms": _IDLE_MS,
            # A client that has frozen or been cut off fails a ping, which ends its calls.
            "grpc.keepalive_time_ms": _PING_MS,
            # Probing would let clients send megabytes for calls that have not had their turn.
            "grpc.http2.bdp_probe": 0,
        }

    async def start(self, host: str) -> int:
        """Returns the port."""
        options = self._options
        address = f"{host}:{options.grpc_port}"
        try:
            if options.tls_cert and options.tls_key:
                pair = Path(options.tls_key).read_bytes(), Path(options.tls_cert).read_bytes()
                port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Fail(f"Cannot listen for gRPC on {address}. Choose a free --grpc-port.") from None
        await self._server.start()
        return port

    async def stop(self) -> None:
        """Returns once every accepted request has been answered."""
        self._stopping.set_result(None)
        stopped = asyncio.create_task(self._server.stop(_FOREVER_SECONDS))
        while self._unanswered and not stopped.done():
            await asyncio.wait([stopped], timeout=_TURN_SECONDS)
        # gRPC cannot end a single call whose client does not read its answer.
        await asyncio.wait([stopped], timeout=self._options.client_timeout)
        await asyncio.gather(self._server.stop(0), stopped)

    async def _once(self, method: str, answer: _Answer, _: Any, context: Any) -> bytes:
        call = Call(self._service.ledger, "grpc", method)
        context.add_done_callback(lambda _: call.end())
        reply = b""
        with self._answering(call):
            try:
                self._check_access(call, context, is_probe=method in _PROBES)
                reply = await answer(call, await self._receive(call, context))
            except Exception as error:
                _set_status(context, call.failed(error))
        call.hold_accepted(len(reply))
        return reply

    @contextlib.contextmanager
    def _answering(self, call: Call) -> Iterator[None]:
        self._unanswered += 1
        try:
            yield
        except asyncio.CancelledError:
            call.abandoned()
            raise
        finally:
            self._unanswered -= 1

    async def _stream(self, _: Any, context: Any) -> None:
        """Requests are answered in turn. One that fails leaves the stream open."""
        opening = Call(self._service.ledger, "grpc", "ModelStreamInfer")
        try:
            self._check_access(opening, context)
            while await self._answer_next(context):
                pass
        except Exception as error:
            _set_status(context, opening.failed(error))
            opening.end()

    async def _answer_next(self, context: Any) -> bool:
        reading = asyncio.ensure_future(context.read())
        try:
            await asyncio.wait([reading, self._stopping], return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_stopping = reading.cancel()
        if is_stopping:
            context.set_code(grpc.StatusCode.UNAVAILABLE)
            context.set_details("The server is stopping.")
        if is_stopping or reading.result() is grpc.aio.EOF:
            return False
        call = Call(self._service.ledger, "grpc", "ModelStreamInfer")
        try:
            with self._answering(call):
                try:
                    reply = await self._infer(call, reading.result(), is_streamed=True)
                except Exception as error:
                    reply = codec.encode_stream_error(str(call.failed(error)), call.request_id)
            call.hold_accepted(len(reply))
            await context.write(reply)
        finally:
            call.end()
        return True

    def _check_access(self, call: Call, context: Any, *, is_probe: bool = False) -> None:
        metadata = context.invocation_metadata() or ()
        headers = {key.encode(): text.encode() for key, text in metadata if isinstance(text, str)}
        call.name(headers.get(b"x-request-id", b"").decode())
        self._service.guard.check(headers, is_probe=is_probe)

    async def _receive(self, call: Call, context: Any) -> bytes:
        call.hold(0)
        await self._turns.acquire()
        turn = [self._turns.release]

        def end_turn() -> None:
            if turn:
                turn.pop()()

        timer = asyncio.get_running_loop().call_later(_TURN_SECONDS, end_turn)
        try:
            async with asyncio.timeout(self._options.client_timeout):
                data = await context.read()
        except TimeoutError:
            raise TooSlow("The request arrived too slowly.") from None
        finally:
            timer.cancel()
            end_turn()
        if data is grpc.aio.EOF:
            raise RequestError("The call brought no message that could be read.")
        return data

    async def _infer(self, call: Call, data: bytes, *, is_streamed: bool = False) -> bytes:
        size = len(data)
        call.hold(size)
        message = await call.convert(size, codec.parse_inference, data, self._options)
        name, version = message.model_name, message.model_version
        call.name(message.id)
        self._service.admit(call, name, version)
        request = await call.convert(size, codec.decode_request, message, self._options)
        del data, message
        response = await self._service.infer(call, name, version, request)
        return await call.convert(response.size, codec.encode_response, response, is_streamed)

    async def _simple_answer(
        self, method: str, operation: Callable[[Any], Any], _: Call, data: bytes
    ) -> bytes:
        if len(data) > SMALL_BYTES:
            raise TooLarge(f"A {method}Request may have at most {SMALL_BYTES} bytes.")
        fields = operation(codec.parse(f"{method}Request", data))
        if inspect.isawaitable(fields):
            fields = await fields
        return message_class(f"{method}Response")(**fields or {}).SerializeToString()


def _operations(service: Service) -> dict[str, Callable[[Any], Any]]:
    """From each method's request to its response's fields."""
    repository = service.repository

    async def index(request: Any) -> dict[str, Any]:
        return {"models": await repository.index(only_ready=request.ready)}

    return {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": repository.is_ready},
        "ServerMetadata": lambda _: service.server_metadata(),
        "ModelReady": lambda r: {"ready": service.model_ready(r.name, r.version)},
        "ModelMetadata": lambda r: service.model_metadata(r.name, r.version),
        "ModelConfig": lambda r: {"config": service.model_config(r.name, r.version)},
        "ModelStatistics": lambda r: service.model_statistics(r.name, r.version),
        "RepositoryIndex": index,
        "RepositoryModelLoad": lambda r: service.load(r.model_name, r.parameters),
        "RepositoryModelUnload": lambda r: repository.unload(r.model_name),
    }


def _set_status(context: Any, error: RequestError) -> None:
    context.set_code(grpc.StatusCode[error.grpc_code])
    context.set_details(str(error)[:_MAX_DETAILS])


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs an error and a traceback whenever a client leaves before its answer is sent."""
    return not str(record.msg).startswith("ExecuteBatchError")
