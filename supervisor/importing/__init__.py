"""`import`: converts a supervisord.conf or a Procfile, and lists what it could not carry over."""

import re
from pathlib import Path

from ..config.files import read_text
from ..core.errors import ConfigError
from . import procfile, supervisord
from .draft import ConversionError, Draft, one_line

__all__ = ["Draft", "convert"]

_SECTION = re.compile(r"^[ \t]*\[[^\]\s][^\]\n]*\][ \t]*([;#].*)?$", re.MULTILINE)


def convert(path: Path) -> Draft:
    text, draft = read_text(path, "name a supervisord.conf or a Procfile"), Draft()
    try:
        (supervisord if _SECTION.search(text) else procfile).convert(path, text, draft)
    except ConversionError as error:
        raise ConfigError(f"{path}: {one_line(str(error))}") from None
    return draft
