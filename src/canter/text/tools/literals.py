"""Values as models write them: in JSON, in Python, or in a mixture of the two."""

import ast
import json
import re
from typing import Any, NoReturn

from canter.text.scanner import Malformed, Reading, Scanner, Sink

_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_STRINGS = re.compile(r"[\w\s.,:+-]*")
_IN_STRING = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_STRING_OR_WORD = re.compile(
    r"""(?P<quote>["']) (?P<text>(?:\\.|(?!(?P=quote))[^\\])*+) (?P<end>["']?) | \w+""", re.VERBOSE | re.DOTALL
)
_WORDS = {"true": "True", "false": "False", "null": "None", "none": "None"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
_ESCAPED = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "/": "/", "\\": "\\", '"': '"', "'": "'"}


def as_json(text: str) -> str:
    """The value that `text` spells, as JSON. Text that is JSON already is kept to the digit."""
    try:
        _check_json(text)
    except (ValueError, RecursionError):
        try:
            python = _STRING_OR_WORD.sub(_as_python, text.strip())
            text = json.dumps(ast.literal_eval(python), ensure_ascii=False)
            _check_json(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError):
            raise Malformed from None
    return text.strip()


def parse_literal(text: str) -> Any:
    return json.loads(as_json(text))


def _check_json(text: str) -> None:
    value = json.loads(text, parse_constant=_refuse)
    json.dumps(value, ensure_ascii=False).encode()  # no reply could carry an escaped lone surrogate's value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _as_python(token: re.Match[str]) -> str:
    """A string may hold either language's escapes, and raw line breaks."""
    if not token["quote"]:
        return _WORDS.get(token[0].lower(), token[0])
    if not token["end"]:
        raise ValueError("a string is not closed")
    text = _ESCAPE.sub(_unescaped, token["text"])
    return repr(text.encode("utf-16", "surrogatepass").decode("utf-16"))  # JSON escapes some characters as pairs


def _unescaped(escape: re.Match[str]) -> str:
    """An unknown escape keeps its backslash, as in Python: it is part of a regex or a path."""
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])


def copy_literal(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Find where a value ends, by its quotes and brackets alone."""
    yield from scanner.spaces()
    depth = 0
    while True:
        next_character = yield from scanner.peek()
        if next_character in _IN_STRING:
            yield from _copy_string(scanner, sink)
        elif next_character in ("{", "[", "(") or (depth and next_character in ("}", "]", ")")):
            depth += 1 if next_character in "{[(" else -1
            sink((yield from scanner.character()))
        elif depth:
            raise Malformed
        else:
            yield from scanner.run(_SCALAR, sink)
        if not depth:
            return
        yield from scanner.run(_BETWEEN_STRINGS, sink)


def read_literal(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_literal(scanner, pieces.append)
    return "".join(pieces)


def _copy_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    quote = yield from scanner.character()
    sink(quote)
    while True:
        yield from scanner.run(_IN_STRING[quote], sink)
        sink(character := (yield from scanner.character()))
        if character == quote:
            return
        sink((yield from scanner.character()))  # what the backslash escapes
