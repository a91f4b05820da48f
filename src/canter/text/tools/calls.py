"""What the call formats share."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from canter.text.rules import Rules
from canter.text.scanner import Malformed, Reading, Scanner, Sink
from canter.text.template.messages import Message, text_of
from canter.text.tools.function import Function

Conversation: TypeAlias = tuple[Sequence[Message], Sequence[Message]]  # messages and tools

_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_STRINGS = re.compile(r"[\w\s.,:+-]*")
_IN_STRING = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}


class Delta(NamedTuple):
    """A call's first delta has its id and name. The pieces of `arguments` join into JSON."""

    position: int
    id: str | None
    name: str | None
    arguments: str


class CallFormat(ABC):
    opener: str  # the text that starts calls; with none, they can only start the answer, with one of `initials`
    initials = ""  # in Lark
    markers: tuple[str, ...]  # all that some vocabularies have control tokens for

    @abstractmethod
    def read(self, scanner: Scanner, calls: "Calls") -> Reading[None]:
        """Read the calls that follow one opener, or raise `Malformed`."""

    @abstractmethod
    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        """All that follows the first opener."""

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        """The messages and tools to give the template, with whatever it cannot render written out."""
        return messages, tools

    def template(self, source: str) -> str:
        """The chat template to render that conversation with."""
        return source


class Calls:
    """Takes what a format reads, and sends each call on: whole once it proves well formed, or piecemeal if `eager`."""

    _name: str

    def __init__(
        self, functions: Mapping[str, Function], scanner: Scanner, send: Callable[[Delta], None], eager: bool
    ) -> None:
        self.count = 0
        self._functions = functions
        self._scanner = scanner
        self._send = send
        self._eager = eager
        self._reset()

    def name(self, name: object) -> Function:
        if self._name or not isinstance(name, str) or name not in self._functions:
            raise Malformed
        self._name = name
        return self._functions[name]

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        if self._eager and self._name:
            self._flush()

    def finish(self) -> None:
        if not self._arguments:
            self.write("{}")
        if not self._name or not isinstance(parse_json("".join(self._arguments)), dict):
            raise Malformed
        if self._sent < len(self._arguments):
            self._flush()
        self.abandon()

    def abandon(self) -> str:
        """Leave the current call. Returns its text, unless some of it has been sent."""
        text = self._scanner.taken()
        if self._sent:
            self.count += 1
            text = ""
        self._reset()
        return text

    def _reset(self) -> None:
        self._name = ""
        self._arguments: list[str] = []
        self._sent = 0

    def _flush(self) -> None:
        id, name = (None, None) if self._sent else (f"call_{secrets.token_hex(12)}", self._name)
        self._send(Delta(self.count, id, name, "".join(self._arguments[self._sent :])))
        self._sent = len(self._arguments)


def write_calls(message: Message, write: Callable[[Sequence[Message]], str]) -> Message:
    """A message with its calls written into its content. `write` takes their names and arguments."""
    plain = dict(message)
    if calls := plain.pop("tool_calls", None):
        plain["content"] = "\n".join(filter(None, [text_of(plain), write([call["function"] for call in calls])]))
    return plain


def read_list(scanner: Scanner, read_item: Callable[[], Reading[None]]) -> Reading[None]:
    yield from scanner.expect("[")
    yield from read_item()
    while (yield from scanner.follows(",")):
        yield from read_item()
    yield from scanner.expect("]")


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=_refuse)
        json.dumps(value, ensure_ascii=False).encode()  # no reply could carry an escaped lone surrogate's value
    except (ValueError, RecursionError):
        raise Malformed from None
    return value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def copy_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Find where a JSON or Python value ends, by its quotes and brackets alone."""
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


def read_value(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from copy_value(scanner, pieces.append)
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
