"""Clients that cost little: they send bytes that were made beforehand."""

import asyncio
import contextlib
import json

import grpc
import httptools
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

_STATUSES = {"INVALID_ARGUMENT": 400, "RESOURCE_EXHAUSTED": 413, "UNAVAILABLE": 503}
# The status of a request that got no answer.
LOST = 0


def _described(name, array):
    return {"name": name, "datatype": np_to_triton_dtype(array.dtype), "shape": list(array.shape)}


def post(model, body, *headers):
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: localhost", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


class HttpClient(asyncio.Protocol):
    """One connection, with binary tensors both ways, as tritonclient has them by default."""

    @staticmethod
    def request(model, feed, request_id=""):
        inputs = [
            {**_described(name, array), "parameters": {"binary_data_size": array.nbytes}}
            for name, array in feed.items()
        ]
        header = {"id": request_id, "inputs": inputs, "parameters": {"binary_data_output": True}}
        text = json.dumps(header).encode()
        body = b"".join([text, *(array.tobytes() for array in feed.values())])
        return post(model, body, f"Inference-Header-Content-Length: {len(text)}")

    @staticmethod
    def last_output(body, like):
        return np.frombuffer(body[-like.nbytes :], like.dtype)

    @classmethod
    async def connect(cls, server):
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(cls, "127.0.0.1", server.http))[1]

    def connection_made(self, transport):
        self._transport, self._parser = transport, httptools.HttpResponseParser(self)
        self._answer, self._pieces = None, []

    @property
    def is_open(self):
        return not self._transport.is_closing()

    def send(self, request):
        """A future for the status and the body, which ends with the last output's bytes."""
        self._answer, self._pieces = asyncio.get_running_loop().create_future(), []
        self._transport.write(request)
        return self._answer

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, piece):
        self._pieces.append(piece)

    def on_message_complete(self):
        if not self._parser.should_keep_alive():
            self._transport.close()
        self._answer.set_result((self._parser.get_status_code(), b"".join(self._pieces)))

    def connection_lost(self, error):
        with contextlib.suppress(asyncio.InvalidStateError, AttributeError):
            self._answer.set_result((LOST, str(error).encode()))

    async def close(self):
        self._transport.abort()


class JsonClient(HttpClient):
    @staticmethod
    def request(model, feed, request_id=""):
        inputs = [
            {**_described(n, array), "data": array.ravel().tolist()} for n, array in feed.items()
        ]
        text = json.dumps({"id": request_id, "inputs": inputs}).encode()
        return post(model, text, "Content-Type: application/json")

    @staticmethod
    def last_output(body, like):
        return np.array(json.loads(body)["outputs"][-1]["data"], like.dtype)


class GrpcClient:
    is_open = True
    last_output = staticmethod(HttpClient.last_output)

    @staticmethod
    def request(model, feed, request_id=""):
        return service_pb2.ModelInferRequest(
            model_name=model,
            id=request_id,
            inputs=[_described(*entry) for entry in feed.items()],
            raw_input_contents=[array.tobytes() for array in feed.values()],
        ).SerializeToString()

    @classmethod
    async def connect(cls, server):
        client = cls()
        options = [("grpc.enable_http_proxy", 0)]
        client._channel = grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc}", options)
        client._infer = client._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        return client

    async def send(self, request):
        try:
            return 200, await self._infer(request)
        except grpc.aio.AioRpcError as error:
            is_refusal = error.code().name != "UNAVAILABLE" or "Try again" in error.details()
            status = _STATUSES.get(error.code().name, LOST) if is_refusal else LOST
            return status, error.details().encode()

    async def close(self):
        await self._channel.close()
