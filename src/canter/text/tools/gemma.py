"""Gemma 4's calls. They are like JSON, but keys are bare, and a string lies unescaped between two quote tokens."""

import json
import re
from collections.abc import Sequence
from typing import Any

from canter.text.rules import ANY, Rules, either, literal, without
from canter.text.scanner import Malformed, Markers, Reading, Scanner, Sink
from canter.text.tools.bare_strings import bare_string, is_one_word
from canter.text.tools.calls import BlockGrammar, CallFormat, Calls, skip_closer
from canter.text.tools.function import NAME, Function
from canter.text.tools.literals import as_json, read_literal
from canter.text.tools.value_grammar import ValueGrammar, key_kinds

QUOTE, OPENER, CLOSER = '<|"|>', "<|tool_call>", "<tool_call|>"
_MAX_DEPTH = 100

_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_WORD = re.compile(r"[^,{}\[\]<]*")
_KEY_PART = r"""[^\x00-\x20:,{}\[\]<"'\s]+"""
_BARE_KEY = re.compile(f"{_KEY_PART}( +{_KEY_PART})*")  # what a grammar lets be written with no quotes
_STRING_ENDS = Markers(QUOTE, "}" + CLOSER)


class Gemma(CallFormat):
    """`<|tool_call>call:f{x:1,y:<|"|>z<|"|>}<tool_call|>`"""

    opener = OPENER
    heads = (f"{OPENER}call:",)
    initials = ("call:",)
    markers = OPENER, CLOSER, QUOTE

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.follows(OPENER)
        yield from scanner.follows("call:")
        yield from scanner.spaces()
        calls.name((yield from scanner.word(NAME)))
        if not (yield from scanner.comes("{")):
            raise Malformed
        yield from _copy_value(scanner, calls.write, _MAX_DEPTH)
        yield from scanner.follows("}")  # one too many
        yield from skip_closer(scanner, CLOSER)
        calls.finish()

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        call = either(f"{literal(each.name)} {_Values(rules, each).arguments()}" for each in functions)
        return BlockGrammar(f"{call} {literal(CLOSER)}")

    def template(self, source: str) -> str:
        """Published templates end the model's turn after text that came with calls, and then open no other."""
        return (
            "{% set prompt %}" + source.removesuffix("\n") + "{% endset %}{{ prompt }}"
            r'{{ "<|turn>model\n" if add_generation_prompt and prompt.endswith("<turn|>\n") else "" }}'
        )


def _copy_value(scanner: Scanner, sink: Sink, depth: int) -> Reading[None]:
    """As JSON, which may also be how it is written. A word that spells no other value is a string."""
    if not depth:
        raise Malformed
    if (yield from scanner.follows("{")):
        yield from _copy_items(scanner, sink, "{}", depth)
    elif (yield from scanner.follows("[")):
        yield from _copy_items(scanner, sink, "[]", depth)
    elif (yield from scanner.comes(QUOTE, '"', "'")):
        yield from _copy_string(scanner, sink)
    else:
        word = (yield from scanner.word(_WORD)).strip()
        if not word or not (yield from scanner.peek()):  # or it may have been cut short
            raise Malformed
        try:
            sink(as_json(word))
        except Malformed:
            sink(json.dumps(word, ensure_ascii=False))


def _copy_items(scanner: Scanner, sink: Sink, brackets: str, depth: int) -> Reading[None]:
    """The rest of an object or an array. The end of the call closes it too."""
    sink(brackets[0])
    comma = ""
    while not (yield from scanner.follows(brackets[1])) and not (yield from scanner.comes(CLOSER)):
        sink(comma)
        if brackets == "{}":
            yield from _copy_key(scanner, sink)
        yield from _copy_value(scanner, sink, depth - 1)
        if not (yield from scanner.follows(",")) and not (yield from scanner.comes(brackets[1], CLOSER)):
            raise Malformed
        comma = ", "
    sink(brackets[1])


def _copy_key(scanner: Scanner, sink: Sink) -> Reading[None]:
    if (yield from scanner.comes(QUOTE, '"', "'")):
        yield from _copy_string(scanner, sink)
    else:
        yield from scanner.spaces()
        key = yield from scanner.word(_KEY)
        if not (yield from scanner.comes(":")):
            raise Malformed
        sink(json.dumps(key.strip(), ensure_ascii=False))
    yield from scanner.expect(":")
    sink(": ")


def _copy_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """The answer's last string may lack its closing quote."""

    def escape(text: str) -> None:
        sink(json.dumps(text, ensure_ascii=False)[1:-1])

    if not (yield from scanner.follows(QUOTE)):
        sink(as_json((yield from read_literal(scanner))))
        return
    sink('"')
    while (marker := (yield from scanner.until(_STRING_ENDS, escape))) != QUOTE:
        if marker is None:
            raise Malformed
        if (yield from scanner.ahead(_is_last(scanner, marker))):
            break
        escape((yield from scanner.character()))
    yield from scanner.accept(QUOTE)
    sink('"')


def _is_last(scanner: Scanner, text: str) -> Reading[bool]:
    yield from scanner.accept(text)
    return (yield from scanner.ends()) and not scanner.cut


class _Values(ValueGrammar):
    """Whatever is left to llguidance, such as an array with `uniqueItems`, is in JSON, which the reader takes too."""

    colon, comma = ":", ","

    def _choices(self, schema: Any) -> list[str]:
        branches = self.schemas.branches(schema)
        if {} in branches:
            return self._choices({"type": ["object", "array", "string", "number", "boolean", "null"]})
        strings = [branch for branch in branches if branch["type"] == "string"]
        others = [branch for branch in branches if branch not in strings]
        if not strings:
            return super()._choices(schema)
        text = either(map(bare_string, strings))
        quoted = self._quoted(text if all(map(is_one_word, strings)) else self._without_quote(text))
        return [quoted, *(super()._choices({"anyOf": others}) if others else ())]

    def _writes_object(self, branch: dict[str, Any]) -> bool:
        return branch == {"type": "object"} or super()._writes_object(branch)

    def _spellings(self, key: str) -> list[str]:
        if QUOTE in key:
            return super()._spellings(key)
        return [key if _BARE_KEY.fullmatch(key) else f"{QUOTE}{key}{QUOTE}"]

    def _unlisted(self, branch: dict[str, Any]) -> list[tuple[str, Any]]:
        """Each key has one spelling, so that none can come twice."""
        bare, kinds = f"/{_BARE_KEY.pattern}/", []
        for conditions, schema in key_kinds(branch):
            quoted = self._quoted(self._without_quote(" & ".join([*conditions, f"~{bare}"])))
            kinds.append((f"(({' & '.join([bare, *conditions])}) | {quoted})", schema))
        return kinds

    def _without_quote(self, text: str) -> str:
        free = self._rules.terminal(without(literal(QUOTE)))
        return free if text == either([ANY]) else f"({text} & {free})"

    def _quoted(self, text: str) -> str:
        return self._rules.terminal(f"{literal(QUOTE)} {text} {literal(QUOTE)}")
