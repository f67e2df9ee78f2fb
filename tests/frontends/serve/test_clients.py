"""What clients see: tritonclient over both protocols, and plain HTTP."""

import gzip
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import ortcore
from ortcore.testing import make_model
from ortcore_serve.rpc.messages import MESSAGES, message_class
from ortcore_serve.tensors import DTYPES
from tests.frontends.serve.helpers import (
    CLIENTS,
    ROW,
    answer_on,
    as_json,
    eventually,
    infer,
    inputs_for,
    serving,
    store,
    times,
    whole_request,
)

RNG = np.random.default_rng(0)
INFER = "/v2/models/double/infer"


def echo_model():
    nodes = [make_node("Identity", [name], [f"{name}_out"]) for name in DTYPES]
    inputs = {name: (dtype, None) for name, dtype in DTYPES.items()}
    return make_model(nodes, inputs, [f"{name}_out" for name in DTYPES])


def embedding_model():
    weights = {"table": RNG.standard_normal((50, 512), np.float32)}
    weights["w"] = RNG.standard_normal((512, 512), np.float32) / 20
    nodes = [make_node("Gather", ["table", "ids"], ["h0"])]
    nodes += [make_node("MatMul", [f"h{n}", "w"], [f"h{n + 1}"]) for n in range(8)]
    return make_model(nodes, {"ids": (np.int64, ["n", "length"])}, None, weights)


def classifier_model():
    ml = {"domain": "ai.onnx.ml", "classlabels_strings": ["dog", "cat"]}
    linear = {"coefficients": [1.0, 0.0, 0.0, -1.0], "intercepts": [0.0, 0.5]}
    nodes = [
        make_node("LinearClassifier", ["x"], ["label", "scores"], **linear, **ml),
        make_node("ZipMap", ["scores"], ["by_class"], **ml),
    ]
    return make_model(nodes, {"x": (np.float32, ["n", 2])}, ["label", "by_class"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    store(folder / "repository", "echo", 1, echo_model())
    store(folder / "repository", "embed", 3, embedding_model())
    store(folder / "repository", "pets", 1, classifier_model())
    store(folder, "outside", 1, times(2))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, folder / "repository", f"double={folder}/outside/1/model.onnx") as server:
        yield server


@pytest.fixture(params=CLIENTS)
def client(server, request):
    with server.client(request.param) as client:
        yield client


def described(client, method, *arguments):
    options = {"as_json": True} if "grpc" in type(client).__module__ else {}
    return getattr(client, method)(*arguments, **options)


def extremes(dtype):
    if dtype.hasobject:
        return np.array([b"", "héllo".encode(), b"a\0b", b'"\n'], object)
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    return np.array([np.nan, -np.inf, -0.0, 0.1]).astype(dtype)


def assert_echoed(result, feed):
    for name, given in feed.items():
        found = result.as_numpy(f"{name}_out")
        assert (found.dtype, found.shape) == (given.dtype, given.shape), name
        if given.dtype.hasobject:
            assert [t.encode() if isinstance(t, str) else t for t in found.flat] == [*given.flat]
        else:
            assert found.tobytes() == given.tobytes(), name


@pytest.mark.parametrize("shape", [(2, 2), (), (0, 2)], ids=str)
def test_every_type_comes_back_bit_for_bit(client, shape):
    feed = {n: extremes(t)[: np.prod(shape, dtype=int)].reshape(shape) for n, t in DTYPES.items()}
    assert_echoed(infer(client, "echo", feed), feed)


def test_json_carries_every_type_too(server):
    feed = {name: extremes(dtype) for name, dtype in DTYPES.items()}
    listed = {name: array for name, array in feed.items() if name != "BF16"}  # The client refuses.
    wanted = [CLIENTS["http"].InferRequestedOutput(f"{n}_out", n == "BF16") for n in DTYPES]
    with server.client("http") as client:
        inputs = inputs_for(client, listed, binary_data=False)
        inputs += inputs_for(client, {"BF16": feed["BF16"]})
        assert_echoed(client.infer("echo", inputs, outputs=wanted), feed)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_and_messages_past_grpcs_default_limit(server, algorithm):
    feed = {"x": np.ones((600_000, 2), np.float32)}
    both_ways = {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
    for protocol, options in (("http", both_ways), ("grpc", {"compression_algorithm": algorithm})):
        with server.client(protocol) as client:
            assert (infer(client, "double", feed, **options).as_numpy("y") == 2).all()
    body = as_json({"x": feed["x"][:500]}, parameters={"binary_data_output": True})
    assert gzip.decompress(server.ask(INFER, body, {"Accept-Encoding": "br, gzip"})[1])
    assert server.ask(INFER, body, {"Accept-Encoding": "gzip;q=0"})[1].startswith(b"{")


def test_metadata_config_and_index(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("embed", "3")
    assert not client.is_model_ready("embed", "1") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in described(client, "get_server_metadata")["extensions"]
    metadata = described(client, "get_model_metadata", "double")
    (x,) = metadata["inputs"]
    assert (x["name"], x["datatype"], [*map(int, x["shape"])]) == ("x", "FP32", [-1, 2])
    assert metadata["versions"] == ["1"]
    config = described(client, "get_model_config", "pets")
    config = config.get("config", config)
    assert [output["data_type"] for output in config["output"]] == ["TYPE_STRING", "TYPE_FP32"]
    assert config["parameters"]["batching"]["string_value"] == "on"
    index = described(client, "get_model_repository_index")
    entries = index["models"] if isinstance(index, dict) else index
    states = {(entry["name"], entry["version"]): entry["state"] for entry in entries}
    assert states["embed", "3"] == states["double", "1"] == "READY"


def test_statistics_count_requests_and_rows(client):
    def counts():
        (found,) = described(client, "get_inference_statistics", "double")["model_stats"]
        outcomes = [found["inference_stats"][k].get("count", 0) for k in ("success", "fail")]
        return np.array([*map(int, [found.get("inference_count", 0), *outcomes])])

    before = counts()
    infer(client, "double", {"x": np.ones((3, 2), np.float32)})
    with pytest.raises(InferenceServerException):
        infer(client, "double", {"x": np.ones((3, 5), np.float32)})
    eventually(lambda: (counts() - before).tolist() == [3, 1, 1])
    assert len(described(client, "get_inference_statistics")["model_stats"]) >= 4


def test_zip_map_is_a_matrix_and_classes_can_be_ranked(client):
    x = np.float32([[3, 1], [-1, -4]])
    labels, maps = onnxruntime.InferenceSession(classifier_model().SerializeToString()).run(
        None, {"x": x}
    )
    result = infer(client, "pets", {"x": x})
    assert [label.decode() for label in result.as_numpy("label")] == list(labels)
    assert result.as_numpy("by_class").tolist() == [[row["dog"], row["cat"]] for row in maps]
    module = CLIENTS["grpc" if "grpc" in type(client).__module__ else "http"]
    result = infer(
        client, "pets", {"x": x}, outputs=[module.InferRequestedOutput("by_class", class_count=1)]
    )
    assert result.as_numpy("by_class").tolist() == [[b"3.000000:0"], [b"4.500000:1"]]
    assert result.as_numpy("label") is None


@pytest.mark.parametrize(
    ("model", "feed", "statuses", "words"),
    [
        ("absent", ROW, "404 NOT_FOUND", "No model named 'absent'"),
        ("double", {"x": np.float32([1, 2])}, "400 INVALID_ARGUMENT", "rank"),
        ("double", {"x": np.float64([[1, 2]])}, "400 INVALID_ARGUMENT", "the model takes FP32"),
        ("double", {**ROW, "factor": np.float32([3])}, "400 INVALID_ARGUMENT", "no input 'factor'"),
        ("double", {}, "400 INVALID_ARGUMENT", "lacks the inputs"),
        ("embed", {"ids": np.int64([[50]])}, "400 INVALID_ARGUMENT", "Gather"),
    ],
)
def test_errors_have_a_status_and_a_cause(client, model, feed, statuses, words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        infer(client, model, feed)
    assert caught.value.status().split(".")[-1] in statuses.split()


def test_concurrent_clients_get_the_bits_of_a_lone_call_and_bad_ones_fail_alone(server, folder):
    session = ortcore.InferenceSession(folder / "repository/embed/3/model.onnx")

    def work(seed):
        rng = np.random.default_rng(seed)
        with server.client("grpc" if seed % 2 else "http") as client:
            for _ in range(12):
                feed = {"ids": rng.integers(0, 50, (rng.integers(1, 4), rng.integers(15, 17)))}
                if rng.random() < 0.1:
                    with pytest.raises(InferenceServerException, match="Gather"):
                        infer(client, "embed", {"ids": feed["ids"] + 50})
                else:
                    found = infer(client, "embed", feed).as_numpy("h8")
                    np.testing.assert_array_equal(found, session.run(None, feed)[0], strict=True)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))
    counts = [
        server.metric(f"inference_{k}_total", model="embed") for k in ("executions", "success")
    ]
    assert counts[0] < counts[1]


def test_a_new_version_takes_over_with_no_failed_request(server, folder, client):
    name = type(client).__module__.split(".")[1]
    store(folder / "repository", name, 1, times(1))
    client.load_model(name)
    seen, stop = [], []

    def work():
        while not stop:
            status, body = server.ask(f"/v2/models/{name}/infer", as_json(ROW))
            assert status == 200 and body["outputs"][0]["data"][0] == int(body["model_version"])
            seen.append(body["model_version"])

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(work) for _ in range(2)]
        try:
            eventually(lambda: seen)
            store(folder / "repository", name, 9, b"not a model")
            with pytest.raises(InferenceServerException, match=r"Version 9 .* failed") as caught:
                client.load_model(name)
            assert str(folder) not in str(caught.value) + str(
                server.ask("/v2/repository/index", "")
            )
            assert client.is_server_ready() and set(seen) == {"1"}
            store(folder / "repository", name, 10, times(10))
            client.load_model(name)
            eventually(lambda: seen[-1] == "10")
        finally:
            stop.append(True)
        for worker in workers:
            worker.result()
    client.unload_model(name)
    assert not client.is_model_ready(name) and client.is_server_ready()
    with pytest.raises(InferenceServerException, match="No model named"):
        infer(client, name, ROW)


def test_no_name_leaves_the_repository_and_nothing_is_uploaded(server, folder):
    with server.client("grpc") as client:
        for name in ("../outside", str(folder / "outside"), "echo/../../outside", "..", "a\0b"):
            with pytest.raises(InferenceServerException, match="has no model named"):
                client.load_model(name)
        with pytest.raises(InferenceServerException, match="is refused"):
            client.load_model("echo", config="{}", files={"file:1/model.onnx": b"model"})
    assert server.ask("/v2/repository/models/..%2Foutside/load", "")[0] == 404
    assert server.ask("/v2/repository/models/echo/load", {"parameters": {"config": "{}"}})[0] == 400


def test_a_stream_survives_a_bad_request(server):
    answers = queue.Queue()
    with server.client("grpc") as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for model in ("absent", "double"):
            client.async_stream_infer(model, inputs_for(client, ROW), request_id=model)
        assert "No model named" in str(answers.get(timeout=60))
        result = answers.get(timeout=60)
    assert (result.get_response().id, result.as_numpy("y").tolist()) == ("double", [[2, 4]])


def test_grpc_takes_typed_contents_and_refuses_what_is_no_message(server):
    tensor = {
        "name": "x",
        "datatype": "FP32",
        "shape": [1, 2],
        "contents": {"fp32_contents": [1, 2]},
    }
    with grpc.insecure_channel(server.grpc) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="double", inputs=[tensor]))
        assert reply.raw_output_contents == [np.float32([2, 4]).tobytes()]
        with pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff\xff")
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_messages_agree_with_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            facts = [(f.number, f.type, f.is_repeated) for f in (field, other)]
            assert facts[0] == facts[1], field.full_name
            if field.message_type:
                compare(field.message_type, other.message_type)
            if field.enum_type:
                values = [(value.name, value.number) for value in field.enum_type.values]
                assert values == model_config_pb2.DataType.items()

    for name in filter(lambda name: name.endswith(("Request", "Response")), MESSAGES):
        compare(message_class(name).DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)


def test_an_offer_of_http_2_pipelining_and_chunks(server):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"
    with server.connect() as connection:
        connection.sendall(whole_request(INFER, as_json(ROW), *offer))
        assert answer_on(connection)[1]["outputs"][0]["data"] == [2, 4]
        requests = [whole_request(INFER, as_json(ROW, id=f"n{n}")) for n in range(2)]
        last = whole_request(INFER, as_json(ROW, id="n2"), "Connection: close")
        connection.sendall(b"".join([*requests, last]))
        answers = connection.makefile("rb").read()
    assert -1 < answers.find(b'"n0"') < answers.find(b'"n1"') < answers.find(b'"n2"')
    text = json.dumps(as_json(ROW)).encode()
    assert server.ask(INFER, iter([text[:9], text[9:]]))[0] == 200


def test_errors_are_json_whatever_went_wrong(server):
    for status, arguments in [
        (404, ("/v2/nothing",)),
        (404, ("/v2/models/double/versions/2",)),
        (405, (INFER,)),
        (400, (INFER, "{")),
        (400, (INFER, "{}", {"Inference-Header-Content-Length": "-1"})),
        (400, (INFER, "{}", {"Content-Encoding": "gzip"})),
        (415, (INFER, "{}", {"Content-Encoding": "br"})),
    ]:
        found, body = server.ask(*arguments)
        assert (found, list(body)) == (status, ["error"])
    with server.connect() as connection:
        connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert answer_on(connection)[0] == 400


def test_clients_text_stays_text_in_the_log_and_out_of_the_metrics(server):
    text = 'forged\n{"level": "error"}\x1b[2J\x9b\u2028'
    assert server.ask(INFER, as_json(ROW, id=text))[1]["id"] == text
    assert server.logged(text)["status"] == 200
    server.ask("/v2/models/forged%0A%1B/infer", as_json(ROW, id="refused"))
    server.ask(INFER, {"id": "undecoded", "inputs": [7]})
    assert [server.logged(name)["status"] for name in ("refused", "undecoded")] == [404, 400]
    assert server.log_file.read_text().replace("\n", "").isprintable()
    assert b"forged" not in server.ask("/metrics")[1]
    assert server.metric("responses_total", protocol="http", status="404") >= 1
    assert server.metric("inference_duration_seconds_count", model="double") >= 1


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (403, {"Origin": "https://pages.example"}),
        (403, {"Origin": "null"}),
        (403, {"Origin": "http://localhost:1", "Host": "localhost:2"}),
        (403, {"Sec-Fetch-Site": "cross-site"}),
        (403, {"Referer": "http://pages.example/127.0.0.1"}),
        (403, {"Host": "rebound.example", "Origin": "http://rebound.example"}),
        (403, {"Host": "localhost.rebound.example:8000"}),
        (200, {"Host": "LOCALHOST:9"}),
        (200, {"Host": "[::1]:9", "Sec-Fetch-Site": "none"}),
    ],
)
def test_without_a_token_web_pages_are_refused(server, status, headers):
    assert server.ask(INFER, as_json(ROW), headers)[0] == status
    assert server.ask("/v2/models/double", None, headers)[0] == status
