"""The grammar of an answer in channels: perhaps reasoning, perhaps a preamble, and then text or calls."""

from collections.abc import Sequence

from canter.text.channels import BODY, OPENING, Channels
from canter.text.rules import Rules, either, literal, one_of, without
from canter.text.tools.calls import CallFormat
from canter.text.tools.function import Function


class ChannelGrammar:
    """`text` refers to the caller's grammar for the answer's text, if there is one."""

    def __init__(self, rules: Rules, channels: Channels, text: str | None) -> None:
        self._rules = rules
        self._channels = channels
        self._text = text
        self._words = rules.terminal(without(one_of(channels.breaks)))
        self._break = literal(channels.end + OPENING)

    def calls(self, format: CallFormat, functions: Sequence[Function], parallel: bool) -> str:
        """One call or more, each a message of its own."""
        call = self._rules.rule(either(self._call(format, function) for function in functions))
        return f"{call} ({self._break} {call})*" if parallel and self._channels.several_calls else call

    def write(self, calls: str = "", *, required: bool = False) -> str:
        channels = self._channels
        if channels.begun == "text":
            if required:
                return f"{self._break} {calls}"
            return either([self._last(""), *([f"{self._before('')} {calls}"] if calls and not self._text else [])])
        answer = calls if required else either(filter(None, [self._last(self._header(*channels.texts)), calls]))
        if calls and not required and not self._text:
            answer = f"{self._before(self._header(channels.preamble))}? {answer}"
        if channels.begun:
            return f"{self._before('')} {answer}"
        return f"{self._before(self._header(channels.reasoning))}? {answer}"

    def _header(self, *choices: str) -> str:
        return one_of(choice + BODY for choice in choices)

    def _before(self, header: str) -> str:
        """Free text that another message follows."""
        return self._rules.terminal(f"{header} {self._words} {self._break}")

    def _last(self, header: str) -> str:
        return f"{header} {self._text}" if self._text else self._rules.terminal(f"{header} {self._words}")

    def _call(self, format: CallFormat, function: Function) -> str:
        channels = self._channels
        addresses = one_of(header.format(function.name) for header in channels.calls)
        header = self._rules.terminal(f"{addresses} {self._header(*channels.content_types)}")
        return f"{header} {literal(format.heads[0])} {format.grammar(self._rules, [function], False).from_name}"
