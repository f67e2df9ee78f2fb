"""An inference request and its response, as protobuf messages."""

import itertools
from typing import Any

from google.protobuf.message import DecodeError

from ortcore.frontend import wire_fields
from ortcore_serve.calls import SMALL_BYTES
from ortcore_serve.errors import RequestError, TooLarge, quoted
from ortcore_serve.options import ServerOptions
from ortcore_serve.rpc.messages import message_class
from ortcore_serve.service import Request, Response, check_no_shared_memory
from ortcore_serve.tensors import (
    DATATYPES,
    InputReader,
    check_tensor_count,
    join_strings,
    to_binary,
)

_INPUTS, _OUTPUTS, _RAW_CONTENTS = 5, 6, 7
_MAX_FIELDS = 65536
# The field of typed contents that holds each datatype. FP16 and BF16 have none.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def parse(name: str, data: bytes) -> Any:
    try:
        return message_class(name).FromString(data)
    except DecodeError:
        raise RequestError(f"The message is not a {name}.") from None


def parse_inference(data: bytes, options: ServerOptions) -> Any:
    if len(data) > SMALL_BYTES:
        try:
            _check_bulk(data, options.max_request_bytes // 4)
        except ValueError:
            raise RequestError("The message is not a ModelInferRequest.") from None
    return parse("ModelInferRequest", data)


def _check_bulk(data: bytes, max_typed_bytes: int) -> None:
    """Protobuf spends up to a hundred bytes on a field of two, so fields are counted first."""
    count = typed_bytes = 0
    for number, start, payload, end in wire_fields(data, 0, len(data)):
        inner = wire_fields(data, payload, end) if number in (_INPUTS, _OUTPUTS) else iter(())
        count += 1 + sum(1 for _ in itertools.islice(inner, _MAX_FIELDS))
        typed_bytes += 0 if number == _RAW_CONTENTS else end - start
        if count > _MAX_FIELDS or typed_bytes > max_typed_bytes:
            raise TooLarge(
                f"Besides its raw contents, a request may have {_MAX_FIELDS} fields and "
                f"{max_typed_bytes} bytes."
            )


def decode_request(message: Any, options: ServerOptions) -> Request:
    inputs, raw = message.inputs, message.raw_input_contents
    check_tensor_count(inputs, message.outputs)
    if raw and len(raw) != len(inputs):
        raise RequestError(f"There are {len(inputs)} inputs, but {len(raw)} raw contents.")
    reader = InputReader(options)
    for position, entry in enumerate(inputs):
        check_no_shared_memory(entry.parameters)
        if raw and entry.HasField("contents") and entry.contents.ListFields():
            raise RequestError(f"Input {quoted(entry.name)} has both typed and raw contents.")
        data = memoryview(raw[position]) if raw else _typed_contents(entry, options)
        reader.add(entry.name, entry.datatype, entry.shape, data)
    classes = {}
    for entry in message.outputs:
        check_no_shared_memory(entry.parameters)
        classes[entry.name] = _number(entry.parameters, "classification")
    return Request(message.id, reader.feed, classes, _number(message.parameters, "timeout"))


def _typed_contents(entry: Any, options: ServerOptions) -> memoryview | list[Any]:
    field = _CONTENTS.get(entry.datatype)
    items = getattr(entry.contents, field) if field else ()
    if len(items) > options.max_objects:
        raise TooLarge(f"Input {quoted(entry.name)} has too many values. Send raw contents.")
    return memoryview(join_strings(items)) if entry.datatype == "BYTES" else list(items)


def _number(parameters: Any, key: str) -> int:
    if key not in parameters:
        return 0
    number = parameters[key].int64_param or parameters[key].uint64_param
    if number < 0:
        raise RequestError(f"The parameter {key!r} must not be negative.")
    return number


def encode_response(response: Response, is_streamed: bool) -> bytes:
    """Always with raw contents, the only form that has every type and that tritonclient reads."""
    whole = message_class("ModelStreamInferResponse")(infer_response=response.heading)
    message = whole.infer_response
    for name, array in response.outputs.items():
        message.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        message.raw_output_contents.append(to_binary(array))
    return (whole if is_streamed else message).SerializeToString()


def encode_stream_error(error: str, request_id: str) -> bytes:
    kind = message_class("ModelStreamInferResponse")
    return kind(error_message=error, infer_response={"id": request_id}).SerializeToString()
