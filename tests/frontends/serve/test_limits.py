"""Overload, slow and vanished clients, and stopping, on a server with small limits."""

import contextlib
import gzip
import queue
import signal
import sys
import threading

import grpc
import numpy as np
import pytest
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from ortcore.testing import make_model
from tests.frontends.serve.helpers import (
    FOREVER,
    ROW,
    answer_on,
    as_json,
    eventually,
    head,
    infer,
    inputs_for,
    serving,
    spinner,
    store,
    times,
    whole_request,
)

MIB = 2**20
INFER, SPIN, FILL = (f"/v2/models/{name}/infer" for name in ("double", "spin", "fill"))
BINARY = {"binary_data_output": True}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("limited") / "repository"
    store(repository, "double", 1, times(2))
    store(repository, "spin", 1, spinner())
    nodes = [make_node("ConstantOfShape", ["shape"], ["y"])]
    store(repository, "fill", 1, make_model(nodes, {"shape": (np.int64, [1])}))
    return repository


@pytest.fixture(scope="module")
def server(repository):
    limits = "--max-request-mib 4 --max-queue 2 --concurrency 1 --client-timeout 2"
    with serving(repository.parent, repository, *limits.split()) as server:
        yield server


@pytest.fixture(autouse=True)
def leaves_nothing_behind(server):
    yield
    eventually(lambda: server.metric("held_bytes") == server.metric("inference_queued") == 0)
    assert server.ask(SPIN, as_json({"steps": np.array(3)}))[1]["outputs"][0]["data"] == [3]
    assert "Traceback" not in server.log_file.read_text()


def test_oversized_requests_are_refused(server):
    with server.connect() as connection:
        connection.sendall(head(INFER, 2**40))
        assert answer_on(connection)[0] == 413
    assert server.ask(INFER, bytes(20 * MIB), {"Connection": "close"})[0] == 413
    assert server.ask(INFER, iter([b" " * MIB] * 5))[0] == 413
    assert server.ask(INFER, gzip.compress(bytes(5 * MIB)), {"Content-Encoding": "gzip"})[0] == 413
    assert server.ask(INFER, b'{"inputs": [%s]}' % (b"[]," * MIB))[0] == 413
    assert server.ask("/v2", None, {"X-Long": "a" * 33_000})[0] == 431
    assert server.ask("/v2", None, {"X-Long": "a" * 32_000})[0] == 200
    with server.client("grpc") as client:
        for algorithm in (None, "gzip"):
            with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
                feed = {"x": np.zeros((MIB, 2), np.float32)}
                infer(client, "double", feed, compression_algorithm=algorithm)


def test_a_grpc_message_of_countless_fields_is_not_parsed(server):
    with (
        grpc.insecure_channel(server.grpc) as channel,
        pytest.raises(grpc.RpcError, match="fields"),
    ):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\x2a\x00" * 100_000)


def test_oversized_responses_are_refused(server):
    assert server.ask(FILL, as_json({"shape": np.int64([5 * MIB])}, parameters=BINARY))[0] == 413
    status, body = server.ask(FILL, as_json({"shape": np.int64([MIB])}))
    assert status == 413 and "binary_data_output" in body["error"]


def test_a_full_queue_refuses_and_the_work_of_vanished_clients_is_dropped(server):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(server.connect()).sendall(whole_request(SPIN, as_json(FOREVER)))
        eventually(lambda: server.metric("inference_queued") == 2)
        assert server.ask(SPIN, as_json(FOREVER))[0] == 503
        with server.client("grpc") as client:
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*queue is full"):
                infer(client, "spin", FOREVER)
            assert infer(client, "double", ROW).as_numpy("y").tolist() == [[2, 4]]
    eventually(lambda: server.metric("responses_total", status="499", protocol="http") >= 3)


def test_a_grpc_deadline_stops_the_run(server):
    with (
        server.client("grpc") as client,
        pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"),
    ):
        infer(client, "spin", FOREVER, client_timeout=0.3)


def test_unfinished_uploads_fill_the_memory_for_large_requests_only(server):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(server.connect()).sendall(head(INFER, 4 * MIB) + bytes(3 * MIB))
        eventually(lambda: server.metric("held_bytes") == 12 * MIB)
        assert server.ask(INFER, bytes(3 * MIB))[0] == 503
        assert server.ask(INFER, as_json(ROW))[0] == 200


def test_stalled_clients_are_cut_off_and_keep_nobody_out(server):
    done = threading.Event()
    with contextlib.ExitStack() as stack:
        silent, in_head, in_body, reader = (stack.enter_context(server.connect()) for _ in range(4))
        in_head.sendall(head(INFER, 10)[:-5])
        in_body.sendall(head(INFER, 10) + b"{")
        reader.sendall(
            whole_request(FILL, as_json({"shape": np.int64([3 * MIB])}, parameters=BINARY))
        )
        channel = stack.enter_context(grpc.insecure_channel(server.grpc))
        stack.callback(done.set)
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        calls = [method.future(iter(done.wait, True)) for _ in range(20)]
        with server.client("grpc") as client:
            assert infer(client, "double", ROW).as_numpy("y").tolist() == [[2, 4]]
        assert silent.recv(1) == b""
        assert answer_on(in_head)[0] == answer_on(in_body)[0] == 408
        assert {call.code() for call in calls} == {grpc.StatusCode.DEADLINE_EXCEEDED}
        eventually(lambda: server.metric("held_bytes") == 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to send")
def test_connections_are_limited_and_sigterm_finishes_what_was_accepted(repository, tmp_path):
    models = [f"{name}={repository}/{name}/1/model.onnx" for name in ("spin", "double")]
    limits = "--max-connections", 4, "--concurrency", 1
    with serving(tmp_path, *models, *limits) as server, contextlib.ExitStack() as stack:
        blocker, waiter, uploader = (stack.enter_context(server.connect()) for _ in range(3))
        blocker.sendall(whole_request(SPIN, as_json(FOREVER)))
        eventually(lambda: server.metric("held_bytes"))
        waiter.sendall(whole_request(SPIN, as_json({"steps": np.array(5)})))
        uploader.sendall(whole_request(INFER, as_json(ROW))[:-5])
        answers = queue.Queue()
        client = stack.enter_context(server.client("grpc"))
        client.start_stream(lambda result, error: None)
        feed = inputs_for(client, {"steps": np.array(7)})
        client.async_infer("spin", feed, lambda result, error: answers.put(error or result))
        eventually(lambda: server.metric("inference_queued") == 2)

        with server.connect() as fourth, server.connect() as fifth:
            fifth.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
            fourth.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
            assert answer_on(fifth)[0] == 503

        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "Finishing" in server.log_file.read_text())
        uploader.sendall(whole_request(INFER, as_json(ROW))[-5:])
        assert answer_on(uploader)[1]["outputs"][0]["data"] == [2, 4]
        blocker.close()
        assert answer_on(waiter)[1]["outputs"][0]["data"] == [5]
        assert answers.get(timeout=60).as_numpy("count") == 7
        assert server.process.wait(60) == 0
