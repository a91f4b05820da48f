"""One answer, read token by token into reasoning, text and tool calls."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from canter.text.pieces import Pieces
from canter.text.reasoning import Reasoning
from canter.text.rules import ANY, Rules, either, literal, without
from canter.text.scanner import Malformed, Markers, Reading, Scanner
from canter.text.tools.calls import CallFormat, Calls, Delta
from canter.text.tools.function import Function

_NO_MARKERS = Markers()


@dataclass(frozen=True)
class ToolUse:
    format: CallFormat
    functions: Mapping[str, Function] = field(default_factory=dict)  # those that may be called; none forbids calls
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions.values())
        return strict or self.required or not self.parallel or not self.functions


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer may hold."""

    stops: tuple[str, ...] = ()
    reasoning: Reasoning | None = None
    tools: ToolUse | None = None
    constrained: bool = False  # the caller's schema, regex or grammar holds its text
    opens_turn: bool = False  # it does not continue the prompt's text

    @property
    def needs_grammar(self) -> bool:
        return self.constrained or (self.tools is not None and self.tools.needs_grammar)

    def grammar(self, text: str) -> str:
        """The whole answer in Lark. `text` refers to the caller's grammar, if there is one."""
        rules = Rules()
        reasoning = self.reasoning.grammar(rules) if self.reasoning else ""
        tools = self.tools
        if tools is None:
            return rules.source(f"{reasoning} {text}")
        opener = literal(tools.format.opener)
        prose = without(tools.format.opener) if opener else f"({ANY} & ~(/\\s*/ {tools.format.initials} {ANY}))"
        if self.reasoning:
            prose = f"({prose} & ~{self.reasoning.opening()})"
        choices = [] if tools.required else [text if self.constrained else rules.terminal(prose)]
        if tools.functions:
            if opener and not tools.required and not self.constrained:
                opener = rules.terminal(f"{prose} {opener}")
            choices.append(f"{opener} {tools.format.grammar(rules, list(tools.functions.values()), tools.parallel)}")
        return rules.source(f"{reasoning} {either(choices)}")


class AnswerParser:
    """Holds back whatever might yet prove to be part of a character, a stop string or a marker.

    A call is given whole once it has parsed, so that a malformed one can be given as text instead. Only when the answer
    is streamed, and a grammar vouches for its calls, are their arguments given as they come.
    """

    def __init__(self, pieces: Pieces, answer_format: AnswerFormat, *, stream: bool = False) -> None:
        self.stop: str | None = None  # the stop string that ended it
        self.called = False
        self._pieces = pieces
        self._answer_format = answer_format
        self._opening = answer_format.opens_turn and not answer_format.constrained
        self._undecoded = b""
        self._stops = Markers(*answer_format.stops) if answer_format.stops else None
        self._maybe_stop = ""
        self._text = _Output(trim=answer_format.tools is not None and not answer_format.constrained)
        self._reasoning = _Output(trim=True)
        self._deltas: list[Delta] = []
        self._scanner = Scanner()
        self._reader = (
            self._read(eager=stream and answer_format.needs_grammar)
            if answer_format.reasoning or answer_format.tools
            else None
        )

    def add(self, token: int) -> bool:
        """Take the next token, and say whether the answer goes on."""
        piece = self._pieces[token]
        if self._opening and piece:
            self._opening, piece = False, self._pieces.opening(token)
        data = self._undecoded + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        self.feed(text)
        return self.stop is None

    def feed(self, text: str) -> None:
        if self._reader is None:
            self._say(text)
        else:
            self._scanner.feed(text)
            next(self._reader, None)

    def end(self) -> None:
        """Give up all that was held back."""
        self._scanner.ended = True
        self.feed(self._undecoded.decode(errors="replace"))
        self._text.add(self._maybe_stop)
        self._text.keep_spaces()

    def take(self) -> tuple[str, str, Sequence[Delta]]:
        """The text, reasoning and calls since the last time."""
        deltas, self._deltas = self._deltas, []
        return self._text.take(), self._reasoning.take(), deltas

    def _read(self, eager: bool) -> Reading[None]:
        scanner, answer_format = self._scanner, self._answer_format
        if answer_format.reasoning and (
            yield from answer_format.reasoning.read(scanner, self._reasoning.add, exact=answer_format.constrained)
        ):
            scanner.taken()
        if answer_format.tools and answer_format.tools.functions:
            yield from self._read_calls(
                answer_format.tools.format, Calls(answer_format.tools.functions, scanner, self._call, eager)
            )
        else:
            self._say(scanner.taken())
            yield from scanner.until(_NO_MARKERS, self._say)

    def _read_calls(self, format: CallFormat, calls: Calls) -> Reading[None]:
        scanner = self._scanner
        # In constrained text an opener is only text: inside a JSON string, say.
        openers = Markers(format.opener) if format.opener and not self._answer_format.constrained else _NO_MARKERS
        while True:
            try:
                yield from scanner.expect(format.opener)
                yield from format.read(scanner, calls)
                scanner.taken()
                yield from scanner.spaces()
                if not (yield from scanner.peek()):
                    return
            except Malformed:
                self._say(calls.abandon())
                if not (yield from scanner.until(openers, self._say)):
                    return
                scanner.taken()

    def _say(self, text: str) -> None:
        if self._stops is None:
            self._text.add(text)
        elif self.stop is None:
            text = self._maybe_stop + text
            end, self.stop = self._stops.find(text)
            self._text.add(text[:end])
            self._maybe_stop = "" if self.stop else text[end:]

    def _call(self, delta: Delta) -> None:
        if self.stop is None:
            self._text.add(self._maybe_stop)
            self._maybe_stop = ""
            self._text.drop_spaces()
            self._deltas.append(delta)
            self.called = True


class _Output:
    """Text on its way out. With `trim`, white space waits to see whether anything follows it."""

    def __init__(self, trim: bool) -> None:
        self._trim = trim
        self._ready: list[str] = []
        self._spaces: list[str] = []

    def add(self, text: str) -> None:
        if not self._trim:
            self._ready.append(text)
            return
        if words := text.rstrip():
            self.keep_spaces()
            self._ready.append(words)
        if len(words) < len(text):
            self._spaces.append(text[len(words) :])

    def keep_spaces(self) -> None:
        self._ready += self._spaces
        self._spaces.clear()

    def drop_spaces(self) -> None:
        self._spaces.clear()

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text
