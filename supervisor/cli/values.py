"""Parses JSON that was typed on the command line, with advice on the usual slips."""

from typing import Any

from supervisord_lite.runtime.errors import Violation
from supervisord_lite.runtime.values import decode_json

from ..api.address import CODEC
from ..core.errors import BadRequest


def value_in(body: bytes) -> Any:
    try:
        return decode_json(CODEC.message_from(body))
    except Violation as error:
        if body.strip().lower() in (b"true", b"false", b"yes", b"no"):
            advice = "; write true or false, in lower case and with no quotes"
        elif body.lstrip().startswith((b"{", b"[")):
            advice = ""
        else:
            advice = "; a string needs its own quotes: '\"hi\"'"
        raise BadRequest("bad_json", f"{error}{advice}") from None
