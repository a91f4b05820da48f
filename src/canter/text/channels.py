"""Answers that are a series of messages, each with a header that says whether it is reasoning, text or a call.

    <|start|>assistant HEADER <|message|> BODY END <|start|>assistant HEADER <|message|> BODY

The prompt ends with the first `<|start|>assistant`, and an end token takes the place of the last END.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from canter.text.scanner import Markers, Reading, Scanner, Sink

START, CHANNEL, CONSTRAIN, BODY = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
OPENING = f"{START}assistant"

_FIELD = re.compile(r"[\w.:/=-]*")
_MAX_FIELDS = 12  # which keeps the time linear, since what proves to be no header is read again
_CHANNEL = re.compile(re.escape(CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"(?:\bto=|(?=functions\.))([\w.:/-]+)")
_NO_TOOLS = ("self", "user", "assistant", "all")


class Header(NamedTuple):
    """Its fields may come in any order, and of two the last counts."""

    text: str = ""

    @property
    def tool(self) -> str | None:
        """What the message is addressed to, if not to a speaker."""
        return next((name for name in reversed(_RECIPIENT.findall(self.text)) if name not in _NO_TOOLS), None)

    @property
    def reasons(self) -> bool:
        return _CHANNEL.findall(self.text)[-1:] == ["analysis"] or _RECIPIENT.findall(self.text)[-1:] == ["self"]


@dataclass(frozen=True)
class Channels:
    """The headers here are those that a grammar allows. Any are read."""

    end: str  # of a message that another follows
    reasoning: str
    texts: tuple[str, ...]  # the usual one first
    preamble: str  # of text that another message follows
    calls: tuple[str, ...]  # the usual one first, with {} for the tool's name
    content_types: tuple[str, ...]  # what may follow one of `calls`
    several_calls: bool
    effort_variable: str  # the template's
    efforts: tuple[tuple[str, str], ...]  # each level that the model was not taught, with the nearest that it was
    begun: Literal["reasoning", "text"] | None = None  # the message that the prompt has opened

    @staticmethod
    def of(template: str) -> "Channels | None":
        """The headers that a chat template's source knows."""
        return next((each for each in (HARMONY, MUSE) if each.reasoning in template and each.end in template), None)

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.end, START, CHANNEL, CONSTRAIN, BODY)

    @property
    def breaks(self) -> tuple[str, ...]:
        """What may end a body. Models sometimes leave out the start of what should."""
        return (self.end, START, CHANNEL)

    def with_effort(self, variables: Mapping[str, object]) -> dict[str, object]:
        """A template's variables, with the level of reasoning in this model's words."""
        effort = variables.get("reasoning_effort", "none" if variables.get("enable_thinking") is False else None)
        if not isinstance(effort, str):
            return {**variables}
        effort = dict(self.efforts).get(effort, effort)
        return {self.effort_variable: effort, **variables, "reasoning_effort": effort}

    def after(self, prompt: str) -> "Channels":
        """For the answer to a generation prompt, which may have written the first header."""
        if not prompt.endswith(BODY):
            return self
        return replace(self, begun="reasoning" if Header(prompt.rpartition(START)[2]).reasons else "text")

    def past_reasoning(self, *, may_call: bool) -> tuple[str, "Channels"]:
        """What a prompt must add for there to be no reasoning, and what is then left for the answer."""
        if self.begun == "text":
            return "", self
        close = self.end + OPENING
        if may_call:  # the header is the model's to choose
            return ("" if self.begun else self.reasoning + BODY) + close, replace(self, begun=None)
        return (close if self.begun else "") + self.texts[0] + BODY, replace(self, begun="text")

    def read_first(self, scanner: Scanner) -> Reading[Header]:
        """With no header, a message is text."""
        if self.begun:
            return Header(self.reasoning if self.begun == "reasoning" else "")
        return (yield from self.read_header(scanner)) or Header()

    def read_body(self, scanner: Scanner, sink: Sink) -> Reading[Header | None]:
        """Read the rest of a message, and the next one's header. A break that leads to none is only mentioned."""
        breaks = Markers(*self.breaks)
        while marker := (yield from scanner.until(breaks, sink)):
            if header := (yield from self.read_header(scanner)):
                return header
            yield from scanner.accept(marker)
            sink(marker)
        sink(scanner.rest())
        return None

    def read_header(self, scanner: Scanner) -> Reading[Header | None]:
        """Read a header and the break before it, if they come."""
        start = scanner.mark()
        closed = yield from scanner.follows(self.end)
        opened = yield from scanner.follows(OPENING)
        fields = scanner.mark()
        if opened or (yield from scanner.comes(START, CHANNEL, BODY, "to=")):
            if (yield from self._read_fields(scanner)):
                text = scanner.since(fields).lstrip()
                return Header(text if text.endswith(BODY) else "")
            scanner.rewind(fields)
        elif (yield from scanner.ends(OPENING, CHANNEL, BODY, "to=")) and (closed or scanner.cut):
            return Header()
        if closed and opened:
            return Header()
        scanner.rewind(start)
        return None

    def _read_fields(self, scanner: Scanner) -> Reading[bool]:
        """Whether they lead to a body, or to where a limit cut the answer off."""
        for _ in range(_MAX_FIELDS):
            if (yield from scanner.follows(BODY)):
                return True
            if (yield from scanner.ends(*self.markers)):
                return scanner.cut
            if not (yield from scanner.follows(START, CHANNEL, CONSTRAIN)):
                yield from scanner.spaces()
                if not (yield from scanner.word(_FIELD)):
                    break
        return False


HARMONY = Channels(
    end="<|end|>",
    reasoning=f"{CHANNEL}analysis",
    texts=(f"{CHANNEL}final", f"{CHANNEL}final {CONSTRAIN}json"),
    preamble=f"{CHANNEL}commentary",
    calls=(f"{CHANNEL}commentary to=functions.{{}}", f" to=functions.{{}}{CHANNEL}commentary"),
    content_types=("", f" {CONSTRAIN}json", f"{CONSTRAIN}json", " json"),
    several_calls=False,  # `<|call|>` ends the turn
    effort_variable="reasoning_effort",
    efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
)

MUSE = Channels(
    end="<|eom|>",
    reasoning=" to=self",
    texts=(" to=user", ""),
    preamble=" to=user",
    calls=(" to={}",),
    content_types=("",),
    several_calls=True,
    effort_variable="reasoning_strength",
    efforts=(),
)
