"""What the call formats share."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from canter.text.rules import Rules
from canter.text.scanner import Malformed, Reading, Scanner
from canter.text.template.messages import Message, text_of
from canter.text.tools.function import Function
from canter.text.tools.literals import as_json, parse_literal

Conversation: TypeAlias = tuple[Sequence[Message], Sequence[Message]]  # messages and tools


BLOCK_GAP = r"/\n{0,2}/"  # what a grammar allows between blocks


class Delta(NamedTuple):
    """A call's first delta has its id and name. The pieces of `arguments` join into JSON."""

    position: int
    id: str | None
    name: str | None
    arguments: str


class BlockGrammar(NamedTuple):
    from_name: str  # all that follows a head
    unmarked: str = ""  # a whole block with no opener, in a format that needs none


class CallFormat(ABC):
    """Calls come in blocks. A block starts with an opener, and holds one call or a list of them."""

    opener: str
    heads: tuple[str, ...]  # what a grammar allows from the start of a block up to its first tool's name
    initials: tuple[str, ...] = ()  # what a block starts with if the model leaves the opener out
    needs_opener = True  # if not, the model is taught to start its answer with one of `initials`
    separators: tuple[str, ...] = ()  # what leads to another call in a block that has no closing tag
    markers: tuple[str, ...]  # all that some vocabularies have control tokens for

    @property
    def openers(self) -> tuple[str, ...]:
        """All that starts a block wherever it comes."""
        return (self.opener,)

    @abstractmethod
    def read(self, scanner: Scanner, calls: "Calls") -> Reading[None]:
        """Read one block, or raise `Malformed`."""

    @abstractmethod
    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        """One block, which holds one call unless `parallel`."""

    def aliases(self, functions: Mapping[str, Function]) -> Mapping[str, Function]:
        """The tools, by every name that a model may call them."""
        return functions

    def prepare(self, functions: Iterable[Function]) -> None:  # noqa: B027
        """Do now whatever work reading their calls needs, since that runs on the engine's thread."""

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        """The messages and tools to give the template, with whatever it cannot render written out."""
        return messages, tools

    def template(self, source: str) -> str:
        """The chat template to render that conversation with."""
        return source


class WrittenIntoContent(CallFormat):
    """For a template that lists the tools, but cannot be trusted to show earlier calls."""

    def __init__(self) -> None:
        # Only a template can make a control token, so earlier calls carry stand-ins that no user could guess.
        self.stand_ins = [secrets.token_hex(16) for _ in self.markers]

    @abstractmethod
    def write(self, calls: Sequence[Message]) -> str:
        """A block of these names and arguments, with `stand_ins` in place of `markers`."""

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        return [write_calls(message, self.write) for message in messages], tools

    def template(self, source: str) -> str:
        swaps = (f"replace({old!r}, {new!r})" for old, new in zip(self.stand_ins, self.markers, strict=True))
        return "{% filter " + " | ".join(swaps) + " %}" + source.removesuffix("\n") + "{% endfilter %}"


class Calls:
    """Takes what a format reads, and sends each call on: whole once it proves well formed, or piecemeal if `eager`."""

    _name: str

    def __init__(
        self, functions: Mapping[str, Function], scanner: Scanner, send: Callable[[Delta], None], *, eager: bool
    ) -> None:
        self.functions = functions
        self.count = 0
        self.recipient: str | None = None  # of the message that is being read, if it has a header
        self._scanner = scanner
        self._send = send
        self.eager = eager
        self.begin()

    def begin(self) -> None:
        """A call may start here."""
        self._start = self._scanner.mark()
        self._name = ""
        self._arguments: list[str] = []
        self._sent = 0

    def name(self, name: object) -> Function:
        if self._name or not isinstance(name, str) or name not in self.functions:
            raise Malformed
        self._name = self.functions[name].name
        return self.functions[name]

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        if self.eager and self._name:
            self._flush()

    def finish(self) -> None:
        if not self._name:
            raise Malformed
        if not self._sent:
            self._arguments = [_as_object("".join(self._arguments) or "{}")]
        if self._sent < len(self._arguments):
            self._flush()
        self.count += 1
        self.begin()

    def abandon(self) -> str:
        """Leave the current call. Returns its text, unless some of it has been sent."""
        if self._sent:
            self.count += 1
            return ""
        return self._scanner.since(self._start)

    def _flush(self) -> None:
        id, name = (None, None) if self._sent else (f"call_{secrets.token_hex(12)}", self._name)
        self._send(Delta(self.count, id, name, "".join(self._arguments[self._sent :])))
        self._sent = len(self._arguments)


def _as_object(text: str) -> str:
    """Arguments as a JSON object. Some models put the object in a string, as OpenAI's API does."""
    if isinstance(value := parse_literal(text), str):
        text, value = value, parse_literal(value)
    if not isinstance(value, dict):
        raise Malformed
    return as_json(text)


def write_calls(message: Message, write: Callable[[Sequence[Message]], str]) -> Message:
    """A message with its calls written into its content. `write` takes their names and arguments."""
    plain = dict(message)
    if calls := plain.pop("tool_calls", None):
        plain["content"] = "\n".join(filter(None, [text_of(plain), write([call["function"] for call in calls])]))
    return plain


def read_list(scanner: Scanner, read_item: Callable[[], Reading[None]]) -> Reading[None]:
    """Items between square brackets, which models sometimes leave out."""
    yield from scanner.follows("[")
    yield from read_item()
    while (yield from scanner.follows(",")) and not (yield from scanner.comes("]")):
        yield from read_item()
    yield from scanner.follows("]")


def skip_closer(scanner: Scanner, closer: str) -> Reading[None]:
    """Read a closing tag, which may be missing or cut short."""
    if not (yield from scanner.follows(closer)):
        yield from scanner.ends(closer)
