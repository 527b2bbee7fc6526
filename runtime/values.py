"""Encodes values from handlers and callers, and refuses any that would not decode unchanged."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NoReturn

import msgpack
import msgspec

from .errors import Violation
from .models import as_json_value, is_typed, to_plain

EMPTY_STATE = b"\x80"

_TUPLE = 1  # a msgpack extension type, or a tuple would come back as a list after a crash
_CONTAINERS = (dict, list, tuple)
_BUFFERS = (bytearray, memoryview)  # msgpack would accept these, but decode them as bytes
_CONTAINERS_AND_BUFFERS = _CONTAINERS + _BUFFERS
_BINARY = b"\xc4"  # msgpack's first byte for binary data of up to 255 bytes
_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff/]")
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_A_MARK = bytes(set(range(256)) - set(b'[]{}"'))
_AS_STEPS = bytes.maketrans(b"[]", b"\x01\xff")
_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError)

decode_json = msgspec.json.Decoder().decode


class Codec(msgspec.Struct, frozen=True):
    """The encoders, with the limits they enforce. `what` names the value in an error."""

    message: int = 16 * 2**20
    event: int = 16 * 2**20
    state: int = 64 * 2**20
    artifact: int = 2**30
    nesting: int = 100
    session_name: int = 200
    sends: int = 100_000
    send_bytes: int = 64 * 2**20
    steps: int = 1_000_000
    step_result: int = 64 * 2**20

    def json(self, value: Any, what: str, limit: int) -> bytes:
        """Encodes the value as one line of JSON, of at most `limit` bytes."""
        try:
            data = _encode_json(value)
        except _UNENCODABLE as error:
            self._refuse(value, what, _json_flaw, error)
        if type(value) is not str:
            if not self._is_shallow(data):
                raise self._too_deep(what)
            # msgspec would quietly turn bytes, sets and NaN into something else.
            if not _comes_back_equal(data, value):
                self._inspect(value, what, _json_flaw)
        if len(data) > limit:
            raise too_large(what, len(data), limit)
        return data

    def message_from(self, text: bytes | bytearray) -> bytes:
        """Validates a caller's JSON text, and returns it as one line. Empty text becomes null.

        The text is normally not decoded into objects, which could take thirty times its size in
        memory.
        """
        try:
            data = msgspec.json.format(
                text.decode("utf-8-sig").strip() or "null", indent=-1
            ).encode()
            if not self._is_shallow(data):
                raise self._too_deep("the message")
            if _may_be_out_of_range(data):
                decode_json(data)
        except RecursionError:
            raise self._too_deep("the message") from None
        except UnicodeDecodeError as error:
            raise Violation(
                "bad_json", f"the message is not UTF-8, at byte {error.start}"
            ) from None
        except msgspec.DecodeError as error:
            raise _malformed(text, error) from None
        if len(data) > self.message:
            raise too_large("the message", len(data), self.message)
        return data

    def pack(self, value: Any, what: str) -> bytes:
        """Encodes state or progress as msgpack."""
        try:
            data = pack_state(value)
        except _UNENCODABLE as error:
            self._refuse(value, what, _msgpack_flaw, error)
        # Each level takes at least a byte, so short data can't be too deep.
        if len(data) > self.nesting or _BINARY in data:
            for level in self._levels(value, what):
                if any(isinstance(item, _BUFFERS) for item in level):
                    self._inspect(value, what, _msgpack_flaw)
        if len(data) > self.state:
            raise too_large(what, len(data), self.state)
        return data

    def check_session_name(self, name: object) -> None:
        if not isinstance(name, str):
            problem = f"must be a string, not {type(name).__name__}"
        elif not 1 <= len(name) <= self.session_name:
            problem = f"must have 1 to {self.session_name} characters, not {len(name)}"
        elif found := _NOT_IN_NAMES.search(name):
            problem = f"can't hold {found[0]!r}"
        else:
            return
        raise Violation("bad_session_name", f"a session name {problem}")

    def check_sends(self, count: int, size: int, what: str, advice: str) -> None:
        """Checks the number and size of the sends in one commit.

        A single message of the largest allowed size always fits.
        """
        if count > self.sends:
            limit = f"{self.sends:,} messages (limits.sends)"
        elif size > (most := max(self.send_bytes, self.message)):
            limit = f"{most:,} bytes (limits.send_bytes)"
        else:
            return
        raise Violation("too_large", f"{what} are past the limit of {limit}; {advice}")

    def _is_shallow(self, data: bytes) -> bool:
        """Whether this JSON is within the nesting limit.

        It counts brackets, and decodes nothing.
        """
        if data.count(b"[") + data.count(b"{") <= self.nesting:
            return True
        marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_SQUARE, _NOT_A_MARK)
        brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        steps = brackets.replace(b"[]", b"").translate(_AS_STEPS)  # all but the innermost level
        return max(accumulate(memoryview(steps).cast("b")), default=0) < self.nesting

    def _too_deep(self, what: str) -> Violation:
        return Violation("too_deep", f"{what} is nested past the limit of {self.nesting} levels")

    def _levels(self, value: Any, what: str) -> Iterator[list[Any]]:
        """Yields the containers at each depth in turn, and raises if they go past the limit."""
        level = containers_in([[value]])
        for _ in range(self.nesting):
            yield level
            # Keyed by identity, so that a cycle can't make a level grow without end.
            level = list({id(inner): inner for inner in containers_in(level)}.values())
            if not level:
                return
        raise self._too_deep(what)

    def _inspect(self, value: Any, what: str, flaw: _Flaw) -> None:
        # Raises if the value is too deep, so that the search below ends.
        deque(self._levels(value, what), 0)
        if found := _find_flaw(value, flaw):
            raise Violation("unstorable", f"{what}{found}")

    def _refuse(self, value: Any, what: str, flaw: _Flaw, error: Exception) -> NoReturn:
        self._inspect(value, what, flaw)
        raise Violation("unstorable", f"{what} can't be stored: {error}")


def check_name(name: object, what: str, longest: int) -> str:
    if isinstance(name, str) and 0 < len(name) <= longest and name.isprintable():
        return name
    shown = repr(name[:longest] if isinstance(name, str) else name)
    raise Violation("unstorable", f"the {what} {shown} must be 1 to {longest} printable characters")


def _comes_back_equal(data: bytes, value: Any) -> bool:
    try:
        return (decode_json(data) == value) is True
    except _UNENCODABLE:  # comparing a NumPy array can raise, and so can decoding a huge number
        return False


def _malformed(text: bytes | bytearray, error: msgspec.DecodeError) -> Violation:
    problem = str(error).removeprefix("JSON is malformed: ")
    if place := re.search(r"\(byte (\d+)\)", problem):
        start = max(int(place[1]) - 10, 0)
        problem += f", near {text[start : start + 30].decode(errors='ignore')!r}"
    return Violation("bad_json", f"the message is not JSON: {problem}")


def _may_be_out_of_range(data: bytes) -> bool:
    """Whether the JSON may hold a number that is valid but too large to decode."""
    digits = data.translate(_AS_ZEROS, b"+")
    return b"0e000" in digits or b"0" * 200 in digits


def too_large(what: str, size: int, limit: int, key: str = "") -> Violation:
    problem = f"{what} takes {size:,} bytes, past the limit of {limit:,}"
    return Violation("too_large", f"{problem} (limits.{key})" if key else problem)


def containers_in(level: list[Any]) -> list[Any]:
    """Returns the containers that are directly inside the containers in `level`."""
    return [
        inner
        for outer in level
        for inner in (outer.values() if isinstance(outer, dict) else outer)
        if isinstance(inner, _CONTAINERS_AND_BUFFERS)
    ]


def pack_state(value: Any) -> bytes:
    # Progress is usually an int, and building a Packer costs more than packing one.
    if type(value) is int:
        return msgspec.msgpack.encode(value)
    packer = msgpack.Packer(strict_types=True, default=_pack_tuple, buf_size=1024)
    data: bytes = packer.pack(value)
    return data


def unpack_state(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False, ext_hook=_unpack_tuple)


def _pack_tuple(value: Any) -> Any:
    if type(value) is not tuple:
        raise TypeError(type(value).__name__)
    return msgpack.ExtType(_TUPLE, pack_state(list(value)))


def _unpack_tuple(_code: int, data: bytes) -> tuple[Any, ...]:
    return tuple(unpack_state(data))


_encode_json = msgspec.json.Encoder(enc_hook=as_json_value).encode

type _Flaw = Callable[[Any], str | None]


def _find_flaw(value: Any, flaw: _Flaw) -> str | None:
    """Finds the first part of `value` that can't be stored. Returns its key path and the reason."""
    if flaw is _json_flaw and is_typed(value):
        try:
            value = to_plain(value)
        except _UNENCODABLE as error:
            return f" has type {type(value).__name__}, and can't be stored: {error}"
    if isinstance(value, str) and not value.isascii() and re.search(r"[\ud800-\udfff]", value):
        return " is a str with a lone surrogate, which is not valid Unicode"
    if found := flaw(value):
        return f" {found}"
    if isinstance(value, _CONTAINERS):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if found := _find_flaw(inner, flaw):
                return f"[{key!r}]{found}"
    return None


def _json_flaw(value: Any) -> str | None:
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                return f"has the {type(key).__name__} key {key!r}; JSON keys are strings"
    elif isinstance(value, float) and not math.isfinite(value):
        return f"is the float {value}, which is not a JSON value"
    elif not isinstance(value, str | int | float | list | tuple | None):
        return f"has type {type(value).__name__}, which is not a JSON value"
    return None


def _msgpack_flaw(value: Any) -> str | None:
    if type(value) is int and not -(2**63) <= value < 2**64:
        return "is an int of more than 64 bits; store it as a string"
    if value is None or type(value) in (str, bytes, int, float, bool, *_CONTAINERS):
        return None
    return (
        f"has type {type(value).__name__}, which can't be stored; "
        "use dict, list, tuple, str, bytes, int, float, bool or None"
    )
