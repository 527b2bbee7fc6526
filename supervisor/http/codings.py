"""Decompresses a request's body, and stops at a given size however well it was compressed."""

import gzip
import zlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from io import BytesIO
lazy from compression import zstd  # a Python can be built without it

from ..core.errors import BadRequest

#: Takes the compressed body, and the largest number of bytes to return.
type Decoder = Callable[[bytes | bytearray, int], bytes]


def _gzip(data: bytes | bytearray, most: int) -> bytes:
    return gzip.GzipFile(fileobj=BytesIO(data)).read(most)


def _deflate(data: bytes | bytearray, most: int) -> bytes:
    stream = zlib.decompressobj()
    decoded = stream.decompress(data, most)
    if len(decoded) < most and (not stream.eof or stream.unused_data):
        raise EOFError("the compressed data is incomplete, or other data follows it")
    return decoded


def _zstd(data: bytes | bytearray, most: int) -> bytes:
    try:
        return zstd.ZstdFile(BytesIO(data)).read(most)
    except zstd.ZstdError as error:
        raise OSError(error) from None


_OFFERED = {"gzip": _gzip, "deflate": _deflate} | ({"zstd": _zstd} if find_spec("_zstd") else {})
_DECODERS = _OFFERED | {"x-gzip": _gzip}
ACCEPTED = ", ".join(_OFFERED)


def decoder_for(headers: list[str]) -> Decoder | None:
    """Returns the decoder for these Content-Encoding headers, or None if none is needed."""
    coding = ", ".join(headers).lower()
    if coding in ("", "identity"):
        return None
    if coding not in _DECODERS:
        problem = f"Content-Encoding {coding!r} is not supported; use one of {ACCEPTED}, or none"
        raise BadRequest("unsupported_encoding", problem)
    return partial(_decode, coding)


def _decode(coding: str, data: bytes | bytearray, most: int) -> bytes:
    try:
        return _DECODERS[coding](data, most)
    except (OSError, EOFError, zlib.error) as error:
        problem = f"the body is not {coding}, as its Content-Encoding says it is: {error}"
        raise BadRequest("bad_encoding", problem) from None
