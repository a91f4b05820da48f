"""One answer, read token by token into reasoning, text and tool calls."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from canter.text.channels import Channels, Header
from canter.text.reasoning import Reasoning
from canter.text.rules import Rules
from canter.text.scanner import Markers, Reading, Scanner, Sink
from canter.text.spellings import Spellings
from canter.text.tools.calls import CallFormat, Delta
from canter.text.tools.channel_grammar import ChannelGrammar
from canter.text.tools.function import Function
from canter.text.tools.grammar import AnswerGrammar
from canter.text.tools.reader import CallReader

_NO_MARKERS = Markers()


@dataclass(frozen=True)
class ToolUse:
    format: CallFormat
    functions: Mapping[str, Function] = field(default_factory=dict)  # those that may be called; none forbids calls
    required: bool = False
    parallel: bool = True

    def __post_init__(self) -> None:
        self.format.prepare(self.functions.values())

    @property
    def needs_grammar(self) -> bool:
        strict = any(function.strict for function in self.functions.values())
        return strict or self.required or not self.parallel or not self.functions


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer may hold. Its parts are told apart by tags within one message, or else by `channels`."""

    stops: tuple[str, ...] = ()
    reasoning: Reasoning | None = None
    tools: ToolUse | None = None
    constrained: bool = False  # the caller's schema, regex or grammar holds its text
    opens_turn: bool = False  # it does not continue the prompt's text
    channels: Channels | None = None

    @property
    def is_text(self) -> bool:
        """Whether all of it is text, with no markup."""
        return not (self.reasoning or self.tools or self.channels)

    @property
    def needs_grammar(self) -> bool:
        return self.constrained or (self.tools is not None and self.tools.needs_grammar)

    def grammar(self, text: str) -> str:
        """The whole answer in Lark. `text` refers to the caller's grammar, if there is one."""
        rules, tools = Rules(), self.tools
        if self.channels:
            messages = ChannelGrammar(rules, self.channels, text if self.constrained else None)
            if not tools or not tools.functions:
                return rules.source(messages.write())
            calls = messages.calls(tools.format, list(tools.functions.values()), tools.parallel)
            return rules.source(messages.write(calls, required=tools.required))
        if tools:
            answer = AnswerGrammar(rules, tools.format, self.reasoning, text if self.constrained else None)
            functions = list(tools.functions.values())
            return rules.source(answer.write(functions, required=tools.required, parallel=tools.parallel))
        return rules.source(f"{self.reasoning.grammar(rules) if self.reasoning else ''} {text}")


class AnswerParser:
    """Holds back whatever might yet prove to be part of a character, a stop string or a marker."""

    def __init__(self, spellings: Spellings, answer_format: AnswerFormat) -> None:
        self.stop: str | None = None  # the stop string that ended it
        self.called = False
        self._spellings = spellings
        self._answer_format = answer_format
        self._opening = answer_format.opens_turn and not answer_format.constrained
        self._undecoded = b""
        self._stops = Markers(*answer_format.stops) if answer_format.stops else None
        self._maybe_stop = ""
        self._text = _Output(trim=answer_format.tools is not None and not answer_format.constrained)
        self._reasoning = _Output(trim=True)
        self._deltas: list[Delta] = []
        self._scanner = Scanner()
        channels = answer_format.channels
        self._reader = None if answer_format.is_text else self._read_messages(channels) if channels else self._read()

    def add(self, token: int) -> bool:
        """Take the next token, and say whether the answer goes on."""
        piece = self._spellings[token]
        if self._opening and piece:
            self._opening, piece = False, self._spellings.opening(token)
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

    def end(self, *, cut: bool = False) -> None:
        """Give up all that was held back. With `cut`, a limit on its length ended the answer, and not the model."""
        self._scanner.ended, self._scanner.cut = True, cut
        self.feed(self._undecoded.decode(errors="replace"))
        self._text.add(self._maybe_stop)
        self._text.keep_spaces()

    def take(self) -> tuple[str, str, Sequence[Delta]]:
        """The text, reasoning and calls since the last time."""
        deltas, self._deltas = self._deltas, []
        return self._text.take(), self._reasoning.take(), deltas

    def _read(self) -> Reading[None]:
        scanner, reasoning, calls = self._scanner, self._answer_format.reasoning, self._call_reader()
        constrained, response = self._answer_format.constrained, None
        if reasoning and (yield from reasoning.read_start(scanner)):
            if calls:
                yield from calls.read_reasoning(reasoning.end, self._reasoning.add)
            elif not (yield from scanner.until(Markers(reasoning.end), self._reasoning.add)):
                self._reasoning.add(scanner.rest())
            yield from reasoning.read_end(scanner, exact=constrained)
            if reasoning.response and not constrained:
                opener, closer = reasoning.response
                if (yield from scanner.accept(opener)):
                    yield from scanner.spaces()
                    response = _Response(closer, self._say)
                elif scanner.cut:
                    yield from scanner.ends(opener)
        say = response.add if response else self._say
        if calls:
            yield from calls.read_answer(say, constrained=constrained)
        else:
            yield from scanner.until(_NO_MARKERS, say)
        if response:
            response.end(cut=scanner.cut)

    def _read_messages(self, channels: Channels) -> Reading[None]:
        scanner, calls = self._scanner, self._call_reader()
        text, reasoning = _Paragraphs(self._say), _Paragraphs(self._reasoning.add)
        header: Header | None = yield from channels.read_first(scanner)
        while header:
            sink = reasoning if header.reasons and not (calls and header.tool) else text
            if self._answer_format.constrained and sink is text and not header.tool:
                yield from scanner.until(_NO_MARKERS, self._say)  # within a JSON string, say, a break is only text
                return
            sink.begin()
            if calls and (yield from calls.read_message(header, sink.add)):
                yield from scanner.spaces()
            elif header.tool and (yield from scanner.peek()):
                sink.add(header.text)
            header = yield from channels.read_body(scanner, sink.add)

    def _call_reader(self) -> CallReader | None:
        tools = self._answer_format.tools
        if tools is None or not tools.functions:
            return None
        enforced = self._answer_format.needs_grammar
        return CallReader(self._scanner, tools.format, tools.functions, self._call, enforced=enforced)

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


class _Response:
    """Text without the tag that closes it. The same tag with more text after it is only mentioned."""

    def __init__(self, closer: str, sink: Sink) -> None:
        self._scanner = Scanner()
        self._reader = self._read(closer, sink)

    def add(self, text: str) -> None:
        self._scanner.feed(text)
        next(self._reader, None)

    def end(self, *, cut: bool) -> None:
        self._scanner.ended, self._scanner.cut = True, cut
        self.add("")

    def _read(self, closer: str, sink: Sink) -> Reading[None]:
        scanner, markers = self._scanner, Markers(closer)
        while (yield from scanner.until(markers, sink)):
            yield from scanner.accept(closer)
            if (yield from scanner.ends()):
                return
            sink(closer)
        if not scanner.cut:
            sink(scanner.rest())


class _Paragraphs:
    """Puts a blank line between messages of one kind."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._said = False
        self._gap = ""

    def begin(self) -> None:
        self._gap = "\n\n" if self._said else ""

    def add(self, text: str) -> None:
        if text:
            self._sink(self._gap + text)
            self._said, self._gap = True, ""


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
