"""Damages well-formed requests: `python -m tests.frontends.serve.fuzzing FIRST_SEED LAST_SEED`.

Decoding must give arrays that the body accounts for, or raise RequestError, and nothing else.
"""

import json
import sys

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

from ortcore_serve.errors import RequestError
from ortcore_serve.options import ServerOptions
from ortcore_serve.rest import codec as rest
from ortcore_serve.rpc import codec as rpc
from ortcore_serve.tensors import DTYPES

OPTIONS = ServerOptions(models=[])
ODD_NUMBERS = [0, 1, -1, 3, 2**31, 2**32, 2**63 - 1, -(2**63)]
ODD_VALUES = [
    *(*ODD_NUMBERS, 2**64, 10**400, 1.5, 1e300, float("nan"), True, None),
    *("", "4", "\ud800", "BYTES", "BOOL", [], {}, [[]], [1] * 40, [2**40, 0], [[1], [2, 3]]),
]


def pick(rng, items):
    return items[rng.integers(len(items))]


def random_tensor(rng):
    datatype = pick(rng, list(DTYPES))
    shape = rng.integers(0, 4, rng.integers(4)).tolist()
    numbers = rng.integers(0, 100, shape)
    if datatype != "BYTES":
        array = np.array(numbers).astype(DTYPES[datatype])
        return datatype, array, array.tobytes()
    texts = [("é\0" * 50)[: n % 7] for n in numbers.flat]
    encoded = np.array([text.encode() for text in texts], object)
    binary = serialize_byte_tensor(encoded).item() if texts else b""
    return datatype, np.array(texts, object).reshape(shape), binary


def damage_bytes(rng, data):
    data = bytearray(data)
    at = rng.integers(len(data) + 1)
    piece = pick(rng, [b"", rng.bytes(1), rng.bytes(4), b"\xff" * 4, b"\0" * 4, b"[" * 5000])
    data[at : at + pick(rng, [0, len(piece), 1, len(data)])] = piece
    return bytes(data)


def damage_json(rng, value):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return pick(rng, ODD_VALUES)
    key = pick(rng, list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damage_json(rng, value[key])
    return value


def over_http(rng, tensors, damage):
    inputs, tail = [], b""
    for name, (datatype, array, binary) in tensors.items():
        inputs.append({"name": name, "datatype": datatype, "shape": list(array.shape)})
        if rng.random() < 0.7:
            inputs[-1]["parameters"] = {"binary_data_size": len(binary)}
            tail += binary
        else:
            inputs[-1]["data"] = pick(rng, [array, array.ravel()]).tolist()
    header = {"inputs": inputs, "outputs": [{"name": "y", "parameters": {"classification": 1}}]}
    text = json.dumps(damage_json(rng, header) if damage == "fields" else header).encode()
    body = text + (damage_bytes(rng, tail) if damage == "data" else tail)
    body = damage_bytes(rng, body) if damage == "anywhere" else body
    return rest.decode_request(body, len(text), OPTIONS)[0].feed, len(body)


def over_grpc(rng, tensors, damage):
    message = service_pb2.ModelInferRequest()
    for name, (datatype, array, binary) in tensors.items():
        shape = [*array.shape[1:], pick(rng, ODD_NUMBERS)] if damage == "fields" else array.shape
        message.inputs.add(name=name, datatype=datatype, shape=shape)
        message.raw_input_contents.append(damage_bytes(rng, binary) if damage == "data" else binary)
    data = message.SerializeToString()
    data = damage_bytes(rng, data) if damage == "anywhere" else data
    return rpc.decode_request(rpc.parse_inference(data, OPTIONS), OPTIONS).feed, len(data)


def check(seed):
    """Returns how many of the damaged requests were refused."""
    rng = np.random.default_rng(seed)
    tensors = {f"x{n}": random_tensor(rng) for n in range(rng.integers(1, 4))}
    refused = 0
    for decode in (over_http, over_grpc):
        feed, _ = decode(rng, tensors, None)
        for name, (_, array, _) in tensors.items():
            np.testing.assert_array_equal(feed[name], array, strict=True)
        for damage in ("fields", "data", "anywhere"):
            try:
                feed, size = decode(rng, tensors, damage)
            except RequestError as error:
                assert str(error).isprintable() and len(str(error)) < 500, seed
                refused += 1
            else:
                assert sum(array.size for array in feed.values()) <= size, seed
                flags = [array.view(np.uint8) for array in feed.values() if array.dtype == bool]
                assert all((array <= 1).all() for array in flags), seed
    return refused


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    print(f"{sum(map(check, seeds))} of {6 * len(seeds)} damaged requests were refused.")
