"""A grammar for the formats that put each argument between tags."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from canter.text.rules import ANY, BYTES, NOTHING, SPACES, Rules, either, literal, one_of, without
from canter.text.tools.any_order import Member
from canter.text.tools.bare_strings import bare_string, is_one_word
from canter.text.tools.calls import BLOCK_GAP
from canter.text.tools.function import Function
from canter.text.tools.schemas import Branch, value_schema
from canter.text.tools.value_grammar import ValueGrammar

_INTEGER = "/-?(0|[1-9][0-9]*)/"
# The types that are spelled beside a string's text, since the lexer would not turn back from that to try them
_SPELLINGS = {
    "null": '"null" | "None"',
    "boolean": '"true" | "false" | "True" | "False"',
    "integer": _INTEGER,
    "number": rf"{_INTEGER} /(\.[0-9]+)?/",
}


@dataclass(frozen=True)
class Tags:
    openers: tuple[str, ...]
    heads: tuple[str, ...]
    name_start: str
    name_end: str
    key_start: str
    key_end: str
    value_start: str
    value_end: str
    closers: tuple[str, ...]
    padding: str  # between a value and each of its tags; a format with none may also do without lines between tags

    @property
    def key(self) -> re.Pattern[str]:
        """A key stops at any tag, and at the quote that closes it in some."""
        return re.compile(rf"[^<>\n{self.key_end[0]}]*")


class TaggedGrammar:
    """Bare text can hold anything, so each way for it to end is one terminal with it."""

    def __init__(self, rules: Rules, tags: Tags, parallel: bool) -> None:
        self._rules = rules
        self._tags = tags
        self._parallel = parallel
        self._call = rules.declare()
        self._gap = literal(tags.padding) or '"\\n"?'
        self._value_end = literal(tags.padding + tags.value_end)
        self._closers = f" {self._gap} ".join(map(literal, tags.closers))
        self._to_key = f"{self._gap} {literal(tags.key_start)}"
        self._to_end = f"{self._gap} {self._closers}"
        self._text = rules.terminal(without(*self._endings()))

    def write(self, functions: Sequence[Function]) -> str:
        """One call, from its name on."""
        self._rules.define(self._call, either(map(self._function, functions)))
        return self._call

    def _endings(self) -> Iterator[str]:
        """What the parser takes for the end of a value."""
        tags = self._tags
        yield self._value_end
        yield literal(tags.padding + tags.key_start)
        yield f"{literal(tags.value_end)} {SPACES} {one_of([tags.key_start, *tags.closers, *tags.openers])}"
        later_closers = " ".join(f"({literal(closer)} {SPACES})?" for closer in tags.closers[1:])
        yield f"{literal(tags.closers[0])} {SPACES} {later_closers} {one_of(tags.openers)}"

    def _function(self, function: Function) -> str:
        values = ValueGrammar(self._rules, function, python=True)
        _check_types(values)
        member = partial(self._member, values)
        arguments = values.one_by_one(self._tags.key, member, first=self._to_key, none=self._to_end)
        return f"{literal(function.name)} {literal(self._tags.name_end)} {arguments}"

    def _member(self, values: ValueGrammar, key: str, schema: Any) -> Member:
        tags = self._tags
        branches = values.schemas.branches(schema)
        strings = [branch for branch in branches if branch.get("type", "string") == "string"]
        others = [branch for branch in branches if branch not in strings]
        more: list[str] = []
        last: list[str] = []
        if strings:
            more, last = self._bare_text(strings, others)
        if others or not strings:
            value = values.value({"anyOf": others} if strings else schema)
            more.append(f"{value} {self._rules.terminal(f'{self._value_end}? {self._to_key}')}")
            last.append(f"{value} {self._rules.terminal(f'{self._value_end}? {self._to_end}')}")
        value_start = f"{self._gap} {literal(tags.value_start)}" if tags.value_start else literal(tags.padding)
        start = f"{key} {literal(tags.key_end)} {value_start}"
        return Member(start=start, more=self._rules.rule(either(more)), last=self._rules.rule(either(last)))

    def _bare_text(self, strings: list[Branch], others: list[Branch]) -> tuple[list[str], list[str]]:
        """The ways for such text to lead to another key, and to end the call. Its own end tag may be missing.

        Each intersection costs llguidance dear, and it gives up on a token that takes too much work. So text that
        cannot hold a tag has none, and text with both a pattern and a length has only one, and must have its end tag.
        """
        spellings = [_SPELLINGS[each["type"]] for each in others if len(each) == 1 and each["type"] in _SPELLINGS]
        choices = [*map(bare_string, strings), *spellings]
        terminal, tags = self._rules.terminal, self._tags
        # The parser drops an end tag that lacks its padding, or else a line break, so the rules must not count it.
        dropped = literal(tags.value_end if tags.padding else "\n")
        if ANY in choices:
            text = unclosed = self._text
        elif all(map(is_one_word, strings)):
            text = terminal(either(choices))
            unclosed = f"{text} {dropped}?"
        else:
            allowed = terminal(either(choices))
            text = terminal(f"{allowed} & {self._text}")
            lookalike = f"{dropped} {SPACES}" if tags.padding else dropped
            unclosed = f"((({allowed} & ~({BYTES} {lookalike})) {dropped}?) & {self._text})"
            if any("pattern" in each and ("maxLength" in each or each.get("minLength", 0) > 1) for each in strings):
                unclosed = NOTHING
        closed = terminal(f"{text} {self._value_end}")
        to_key = terminal(f"{unclosed} {literal(tags.padding + tags.key_start)}")
        to_end = terminal(f"{unclosed} {literal(tags.padding)} {self._closers}")
        last = [f"{closed} {self._to_end}", to_end]
        if self._parallel:
            last.append(f"{terminal(f'{to_end} {BLOCK_GAP} {one_of(tags.heads)}')} {self._call}")
        return [f"{closed} {self._to_key}", to_key], last


def _check_types(values: ValueGrammar) -> None:
    """The parser types each value as it comes, before it can know which form the arguments take."""
    schemas = values.schemas
    forms = schemas.forms()
    for key in dict.fromkeys(key for form in forms for key in form.get("properties", ())):
        choices = [schemas.branches(value_schema(form, key)) for form in forms if key in form.get("properties", ())]
        types = {frozenset(branch.get("type", "string") for branch in branches) for branches in choices if branches}
        if len(types) > 1 and any("string" in each for each in types):
            raise values.refusal(f"an argument {key} whose type depends on the others")
