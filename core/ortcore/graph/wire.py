"""Finding the large weights in a serialised model, so that protobuf never copies them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _FIXED64, _LENGTH, _FIXED32 = 0, 1, 2, 5
_LARGE_BYTES = 4096


class Extent(NamedTuple):
    offset: int
    length: int


def split_weights(data: Any) -> tuple[bytes, dict[int, Extent]]:
    """The model without its large raw data, and where that lies, by initializer position.

    `data` is indexed as bytes are. Raises ValueError if it is not well-formed protobuf.
    """
    extents: dict[int, Extent] = {}
    position = 0
    model: list[bytes] = []
    for number, start, payload, end in wire_fields(data, 0, len(data)):
        if number != _GRAPH:
            model.append(data[start:end])
            continue
        graph: list[bytes] = []
        copied = payload
        for inner, tensor_start, tensor_payload, tensor_end in wire_fields(data, payload, end):
            if inner != _INITIALIZER:
                continue
            if tensor_end - tensor_payload >= _LARGE_BYTES:
                tensor = []
                for field, first, raw, last in wire_fields(data, tensor_payload, tensor_end):
                    if field == _RAW_DATA:
                        extents[position] = Extent(raw, last - raw)
                    else:
                        tensor.append(data[first:last])
                graph += [data[copied:tensor_start], *_message(_INITIALIZER, tensor)]
                copied = tensor_end
            position += 1
        model += _message(_GRAPH, [*graph, data[copied:end]])
    return b"".join(model), extents


def wire_fields(data: Any, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number (0 unless length-delimited), start, start of payload, and end."""
    while at < end:
        start = at
        tag, at = _varint(data, at, end)
        kind, payload = tag & 7, at
        if tag < 8 or kind not in (_VARINT, _FIXED64, _LENGTH, _FIXED32):
            raise ValueError(f"byte {start} starts no field")
        if kind == _LENGTH:
            length, payload = _varint(data, at, end)
            at = payload + length
        elif kind == _VARINT:
            _, at = _varint(data, at, end)
        else:
            at += 4 if kind == _FIXED32 else 8
        if at > end:
            raise ValueError(f"it is truncated, {at - end} bytes before the end of a field")
        yield (tag >> 3 if kind == _LENGTH else 0), start, payload, at


def _varint(data: Any, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    raise ValueError(f"it is truncated or damaged at byte {at}")


def _message(number: int, parts: list[bytes]) -> list[bytes]:
    header = bytearray([number << 3 | _LENGTH])
    length = sum(map(len, parts))
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes(header) + bytes([length]), *parts]
