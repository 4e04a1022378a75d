"""A config file as a tree of plain values, however it was saved."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ArgumentError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32

# Hjson reads an unquoted word, such as Python's True, to the end of its line.
_SWALLOWED_KEY = re.compile(r"""^[^{\[]*,\s*["']?\w+["']?\s*:""")
_QUOTED = [re.compile(f"{quote}[^{quote}\\n]*{quote}") for quote in "\"'"]
_LINE_END = re.compile(r"\s*,?\s*((#|//|/\*).*)?$")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_MAX_WORD = 256
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels"


class ConfigError(ArgumentError):
    """A config that is broken, ambiguous, or asks for a feature that Shardwire lacks."""


class ConfigWarning(UserWarning):
    """A part of a config that may not do what its author meant."""


class _Pairs(list[tuple[str, Any]]):
    """An object as written, with any repeated keys."""


def shown(value: object) -> str:
    """A value, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def word(text: str) -> str:
    """A value without its case, or the comma and comment that Hjson keeps on an unquoted one."""
    return _LINE_END.sub("", text.strip()[:_MAX_WORD], count=1).lower()


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Errors name a line or a key; the caller adds the file."""
    if isinstance(source, Mapping):
        return dict(_plain(source, "", 1, lambda _value: False))
    text = _read(source)
    quoted = {match[1:-1] for pattern in _QUOTED for match in pattern.findall(text)}
    tree = _plain(_parse(text), "", 1, lambda value: value not in quoted)
    if not isinstance(tree, dict):
        raise ConfigError(f"it must hold a {{...}} block of settings, not {shown(tree)}")
    return tree


def _read(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"it can't be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    encoding = json.detect_encoding(data)
    try:
        # Every key and setting is ASCII, so a legacy code page can only show in comments.
        text = data.decode(encoding, "replace" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        raise ConfigError(f"byte {error.start} is not valid {encoding}: {error.reason}") from None
    if "\0" in text:
        raise ConfigError("it is not a text file")
    # What pasting from a web page or a chat brings along.
    return _CODE_FENCE.sub("", re.sub("\r\n?", "\n", text)).replace("\u00a0", " ")


def _parse(text: str) -> Any:
    import hjson  # Only a config file needs it, so training works where it can't be installed.

    try:
        tree = hjson.loads(text, object_pairs_hook=_Pairs, parse_float=_decimal, parse_int=_integer)
    except hjson.HjsonDecodeError as error:
        cause = error.msg
        if not text[error.pos :].strip():
            cause = "the file ends too early; check the brackets, and the quotes around words"
        elif any(quote in text.split("\n")[error.lineno - 1] for quote in _CURLY_QUOTES):
            cause = "use straight quotes, not curly ones"
        raise ConfigError(f"line {error.lineno}, column {error.colno}: {cause}") from None
    except IndexError:
        line = text.count("\n") + 1
        raise ConfigError(f"line {line}: the file ends inside a comment or a string") from None
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    if tree == {}:
        raise ConfigError("it is empty")
    return tree


def _decimal(text: str) -> float:
    if abs(number := float(text)) == float("inf"):
        raise ConfigError(f"the number {shown(text)} is too large")
    return number


def _integer(text: str) -> int:
    _decimal(text)
    return int(text)


def _plain(value: Any, path: str, depth: int, unquoted: Callable[[str], bool]) -> Any:
    if isinstance(value, str) and unquoted(value) and _SWALLOWED_KEY.match(value[:_MAX_WORD]):
        raise ConfigError(
            f"{path}: the value {shown(value)} runs on into another key; an unquoted word takes "
            "the rest of its line, so put it in quotes"
        )
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(_TOO_DEEP)
    if not isinstance(value, Mapping | _Pairs):
        return [_plain(item, path, depth + 1, unquoted) for item in value]
    block = {}
    for written, item in value.items() if isinstance(value, Mapping) else value:
        key = str(written).strip()
        where = f"{path}.{key}" if path else key
        if key in block:
            raise ConfigError(f"{where}: this key appears twice")
        if any(quote in key for quote in _CURLY_QUOTES):
            raise ConfigError(f"{where}: use straight quotes, not curly ones")
        block[key] = _plain(item, where, depth + 1, unquoted)
    return block
