"""Receiving, expanding and compressing bodies, within the limits."""

import asyncio
import re
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from ortcore_serve.calls import Call
from ortcore_serve.errors import RequestError, TooLarge, UnknownEncoding, quoted

# zlib's `wbits` for each format.
_FORMATS = {b"gzip": 31, b"deflate": 15}
_REFUSED = re.compile(rb"\s*q=0(\.0*)?\s*")
# Less than this fits one packet as it is.
MIN_COMPRESSED_BYTES = 1024


def number_header(headers: Mapping[bytes, bytes], name: bytes) -> int | None:
    if (value := headers.get(name)) is None:
        return None
    if not value.isdigit() or len(value) > 20:
        raise RequestError(f"The header {name.decode()} must be a whole number.")
    return int(value)


async def read_body(
    call: Call, headers: Mapping[bytes, bytes], receive: Receive, limit: int
) -> bytes | bytearray:
    """Memory is counted as the bytes arrive, so a client that stalls holds only what it sent."""
    encoding = headers.get(b"content-encoding", b"identity").lower()
    if encoding != b"identity" and encoding not in _FORMATS:
        raise UnknownEncoding(f"The encoding {quoted(encoding.decode('latin-1'))} is not gzip.")
    if (number_header(headers, b"content-length") or 0) > limit:
        raise _too_large(limit)
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise asyncio.CancelledError
        body += message["body"]
        more = message["more_body"]
        if len(body) > limit:
            raise _too_large(limit)
        call.hold(len(body))
    if encoding == b"identity":
        return body
    expanded = await call.convert(limit, _expand, body, encoding, limit)
    call.hold(len(expanded))
    return expanded


def _expand(body: bytearray, encoding: bytes, limit: int) -> bytes:
    stream = zlib.decompressobj(_FORMATS[encoding])
    try:
        expanded = stream.decompress(body, limit + 1)
    except zlib.error:
        raise RequestError(f"The body is not valid {encoding.decode()}.") from None
    if len(expanded) > limit:
        raise _too_large(limit)
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The body is not exactly one {encoding.decode()} stream.")
    return expanded


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"A request may have at most {limit} bytes, also once it is decompressed.")


def accepted_encoding(headers: Mapping[bytes, bytes]) -> bytes | None:
    for offer in headers.get(b"accept-encoding", b"").lower().split(b","):
        name, _, weight = offer.partition(b";")
        if name.strip() in _FORMATS and not _REFUSED.fullmatch(weight):
            return name.strip()
    return None


def compress(body: bytes, encoding: bytes) -> bytes:
    """At the quickest level: tensors shrink little more at the others."""
    return zlib.compress(body, zlib.Z_BEST_SPEED, _FORMATS[encoding])
