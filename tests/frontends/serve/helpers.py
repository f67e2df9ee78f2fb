"""Servers in processes of their own, on loopback, and small models for them."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import onnx
import tritonclient.grpc
import tritonclient.http
from onnx.helper import make_node
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from ortcore.testing import make_model

CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


class Server:
    def __init__(self, process, log_file):
        self.process, self.log_file = process, log_file
        lines = []
        while not lines or lines[-1] != "}\n":
            lines.append(process.stdout.readline())
            assert lines[-1], log_file.read_text()
        self.facts = json.loads("".join(lines))
        self.http, self.grpc = self.facts["http"].split("//")[1], self.facts["grpc"]

    def client(self, protocol, **options):
        return CLIENTS[protocol].InferenceServerClient(getattr(self, protocol), **options)

    def ask(self, path, body=None, headers=None, method=None):
        """The status and the body, which is parsed if it is JSON."""
        if isinstance(body, dict):
            body = json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection(self.http, timeout=120)) as connection:
            connection.request(
                method or ("GET" if body is None else "POST"), path, body, headers or {}
            )
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.load(response) if is_json else response.read()

    def connect(self):
        host, port = self.http.split(":")
        return socket.create_connection((host, int(port)), timeout=120)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = [s for family in families for s in family.samples if s.name == f"ortcore_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def logged(self, request_id):
        def find():
            lines = self.log_file.read_text().split("\n")[:-1]
            entries = [json.loads(line) for line in lines if line.startswith("{")]
            return next((entry for entry in entries if entry.get("id") == request_id), None)

        return eventually(find)


@contextlib.contextmanager
def serving(folder, *arguments, env=None):
    command = [sys.executable, "-m", "ortcore", "serve", "--json", *map(str, arguments)]
    command += ["--http-port", "0", "--grpc-port", "0"]
    env = {**os.environ, "ORTCORE_TOKEN": "", **(env or {})}
    with (
        (folder / "server.log").open("wb") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=env
        ) as process,
    ):
        try:
            yield Server(process, folder / "server.log")
        finally:
            process.kill()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def inputs_for(client, feed, **options):
    module = tritonclient.grpc if "grpc" in type(client).__module__ else tritonclient.http
    return [
        module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, **options
        )
        for name, x in feed.items()
    ]


def infer(client, model, feed, **options):
    return client.infer(model, inputs_for(client, feed), **options)


def as_json(feed, **members):
    inputs = [
        {"name": n, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape, "data": x.tolist()}
        for n, x in feed.items()
    ]
    return {"inputs": inputs, **members}


def head(path, length, *more):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *more]
    return "\r\n".join([*lines, "", ""]).encode()


def whole_request(path, body, *more):
    text = json.dumps(body).encode()
    return head(path, len(text), *more) + text


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def store(repository, name, version, model):
    path = repository / name / str(version) / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return path


def times(factor):
    nodes = [make_node("Mul", ["x", "factor"], ["y"])]
    return make_model(nodes, {"x": (np.float32, ["n", 2])}, None, {"factor": np.float32(factor)})


def spinner():
    """Counts to `steps`. With many, it runs until it is stopped."""
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        spin (int64 steps) => (int64 count) <int64 zero = {0}, int64 one = {1}> {
            count = Loop(steps, "", zero) <body = step (int64 i, bool go, int64 a)
                => (bool again, int64 b) { again = Identity(go)  b = Add(a, one) }>
        }""")


FOREVER = {"steps": np.array(2**62)}
ROW = {"x": np.float32([[1, 2]])}
