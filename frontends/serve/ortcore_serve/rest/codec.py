"""An inference request and its response, as JSON followed by binary tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import orjson

from ortcore.frontend import Array
from ortcore_serve.errors import RequestError, TooLarge, quoted
from ortcore_serve.options import ServerOptions
from ortcore_serve.service import Request, Response, check_no_shared_memory
from ortcore_serve.tensors import DATATYPES, InputReader, check_tensor_count, to_binary

Member = TypeVar("Member")

_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number that is not negative",
    bool: "true or false",
}


@dataclass(slots=True)
class BinaryChoice:
    """Which outputs the client wants after the JSON, not within it."""

    default: bool
    named: dict[str, bool]


def parse_object(text: bytes | bytearray, options: ServerOptions) -> dict[str, Any]:
    limit = options.max_objects
    if len(text) > limit and sum(map(text.count, (b",", b"[", b"{"))) > limit:
        raise TooLarge(f"The JSON has more than {limit} values. Send the tensors as binary data.")
    try:
        found = _loads(text)
    except RecursionError:
        raise RequestError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise RequestError(f"The body is not JSON: {error}.") from None
    if type(found) is not dict:
        raise RequestError("The JSON must be an object.")
    return found


def _loads(text: bytes | bytearray) -> Any:
    """orjson is many times quicker, but refuses the bare NaN and Infinity that clients send."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text.decode("utf-8-sig"))


def member(owner: Any, key: str, kind: type[Member], default: Member | None = None) -> Member:
    """A member of a JSON object. One with a default may be absent or null."""
    if type(owner) is not dict:
        raise RequestError(f"Expected an object with the member {key!r}.")
    value = owner.get(key)
    if value is None and default is not None:
        return default
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise RequestError(f"The member {key!r} must be {_KINDS[kind]}.")
    return value


def decode_request(
    body: bytes | bytearray, json_length: int | None, options: ServerOptions
) -> tuple[Request, BinaryChoice]:
    if json_length is None:
        json_length = len(body)
    if json_length > len(body):
        raise RequestError(f"The JSON is to have {json_length} bytes, of a body of {len(body)}.")
    header = parse_object(body if json_length == len(body) else body[:json_length], options)
    # Half a surrogate pair could not be sent back.
    request_id = member(header, "id", str, "").encode(errors="replace").decode()
    try:
        return _request(request_id, header, memoryview(body)[json_length:], options)
    except RequestError as error:
        error.request_id = request_id
        raise


def _request(
    request_id: str, header: Mapping[str, Any], binary: memoryview, options: ServerOptions
) -> tuple[Request, BinaryChoice]:
    inputs, outputs = member(header, "inputs", list), member(header, "outputs", list, [])
    check_tensor_count(inputs, outputs)
    reader = InputReader(options)
    for entry in inputs:
        binary = _read_input(entry, binary, reader)
    if binary:
        raise RequestError(f"The body has {len(binary)} bytes more than its inputs declare.")
    parameters = member(header, "parameters", dict, {})
    choice = BinaryChoice(member(parameters, "binary_data_output", bool, False), {})
    classes = {}
    for entry in outputs:
        name, own = member(entry, "name", str), member(entry, "parameters", dict, {})
        check_no_shared_memory(own)
        classes[name] = member(own, "classification", int, 0)
        choice.named[name] = member(own, "binary_data", bool, choice.default)
    return Request(request_id, reader.feed, classes, member(parameters, "timeout", int, 0)), choice


def _read_input(entry: Any, binary: memoryview, reader: InputReader) -> memoryview:
    """Returns the binary data that is left."""
    name, parameters = member(entry, "name", str), member(entry, "parameters", dict, {})
    datatype, shape = member(entry, "datatype", str), member(entry, "shape", list)
    check_no_shared_memory(parameters)
    data = entry.get("data")
    if (data is None) == (parameters.get("binary_data_size") is None):
        raise RequestError(f"Input {quoted(name)} needs one of `data` and `binary_data_size`.")
    if data is not None:
        reader.add(name, datatype, shape, data if type(data) is list else [data])
        return binary
    size = member(parameters, "binary_data_size", int)
    if size > len(binary):
        raise RequestError(f"Input {quoted(name)} declares more than the {len(binary)} bytes left.")
    reader.add(name, datatype, shape, binary[:size])
    return binary[size:]


def encode_response(
    response: Response, choice: BinaryChoice, options: ServerOptions
) -> tuple[bytes, int | None]:
    """The body, and the JSON's length if binary tensors follow it."""
    entries, blobs, listed = [], [], 0
    for name, array in response.outputs.items():
        entry: dict[str, Any] = {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
        }
        if choice.named.get(name, choice.default):
            blobs.append(to_binary(array))
            entry["parameters"] = {"binary_data_size": len(blobs[-1])}
        elif (listed := listed + array.size) <= options.max_objects:
            entry["data"] = _listed(array.ravel())
        else:
            raise TooLarge(
                f"The outputs have more than {options.max_objects} values, too many for JSON. "
                "Set the request's parameter `binary_data_output`."
            )
        entries.append(entry)
    header = orjson.dumps(
        {**response.heading, "outputs": entries}, option=orjson.OPT_SERIALIZE_NUMPY
    )
    return (b"".join([header, *blobs]), len(header)) if blobs else (header, None)


def _listed(flat: Array) -> Any:
    """Floats are written as float64, which every parser reads back to the same bits."""
    if flat.dtype.kind in "biuO":
        return flat.tolist()
    wide = flat.astype(np.float64)
    # orjson would write null for NaN and the infinities.
    return wide if np.isfinite(wide).all() else orjson.Fragment(json.dumps(wide.tolist()))
