import json

import pytest

from ortcore_serve.errors import RequestError
from ortcore_serve.rest.codec import decode_request
from tests.frontends.serve import fuzzing


def test_damaged_requests_are_refused_or_decoded_within_their_size():
    assert sum(map(fuzzing.check, range(1000))) > 3000


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "words"),
    [
        ("INT8", [1], [128], "does not fit"),
        ("UINT64", [1], [-1], "does not fit"),
        ("FP16", [1], [1e5], "does not fit"),
        ("BYTES", [1], ["\ud800"], "does not fit"),
        ("INT32", [1], [1.5], "not all of its elements"),
        ("INT32", [1], [True], "not all of its elements"),
        ("FP32", [1], ["1"], "not all of its elements"),
        ("FP32", [1], [None], "not all of its elements"),
        ("FP32", [2, 1], [[1, 2]], "nested lists"),
        ("FP32", [-1], [1], "negative"),
        ("FP32", [2**40, 0], [], "spans more than"),
        ("FP32", [3], b"\0" * 8, "needs 12"),
        ("BYTES", [1], b"\xff\xff\xff\xff", "ends before"),
        ("BYTES", [1], b"\0\0\0\0a", "1 bytes follow"),
        ("BYTES", [1], b"\1\0\0\0\xff", "not UTF-8"),
    ],
)
def test_nothing_is_cast_or_guessed(datatype, shape, data, words):
    tail = data if isinstance(data, bytes) else b""
    given = {"parameters": {"binary_data_size": len(tail)}} if tail else {"data": data}
    text = json.dumps({"inputs": [{"name": "x", "datatype": datatype, "shape": shape, **given}]})
    with pytest.raises(RequestError, match=f"Input 'x': .*{words}"):
        decode_request(text.encode() + tail, len(text), fuzzing.OPTIONS)
