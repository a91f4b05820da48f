"""Gemma 4's calls. They are like JSON, but keys are bare, and a string lies unescaped between two quote tokens."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from canter.text.rules import ANY, Rules, either, literal, without
from canter.text.scanner import Malformed, Markers, Reading, Scanner, Sink
from canter.text.tools.bare_strings import bare_string, is_one_word
from canter.text.tools.calls import BlockGrammar, CallFormat, Calls, skip_closer
from canter.text.tools.function import NAME, Function
from canter.text.tools.literals import as_json, read_literal
from canter.text.tools.schemas import Schemas
from canter.text.tools.value_grammar import ValueGrammar, key_kinds

QUOTE, OPENER, CLOSER = '<|"|>', "<|tool_call>", "<tool_call|>"
_MAX_DEPTH = 100

_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_WORD = re.compile(r"[^,{}\[\]<]*")
_KEY_PART = r"""[^\x00-\x20:,{}\[\]<"'\s]+"""
_BARE_KEY = re.compile(f"{_KEY_PART}( +{_KEY_PART})*")  # what a grammar lets be written with no quotes
_NEXT_KEY = re.compile(r", ?([^:,]+):")
_STRING_ENDS = Markers(QUOTE, "}" + CLOSER)


class Gemma(CallFormat):
    """`<|tool_call>call:f{x:1,y:<|"|>z<|"|>}<tool_call|>`"""

    opener = OPENER
    heads = (f"{OPENER}call:",)
    initials = ("call:",)
    markers = OPENER, CLOSER, QUOTE

    def prepare(self, functions: Iterable[Function]) -> None:
        for function in functions:
            _ = function.guide

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.follows(OPENER)
        yield from scanner.follows("call:")
        yield from scanner.spaces()
        function = calls.name((yield from scanner.word(NAME)))
        if (yield from scanner.follows("{")):
            yield from _copy_items(scanner, calls.write, "{}", lambda: _copy_argument(scanner, calls, function))
        elif function.parameters.get("required") or not (yield from scanner.comes(CLOSER, f"(){CLOSER}")):
            raise Malformed
        else:
            yield from scanner.follows("()")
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


def _copy_argument(scanner: Scanner, calls: Calls, function: Function) -> Reading[None]:
    """A string that lacks a quote, or both, is known by the tool's schema."""
    key = yield from _copy_key(scanner, calls.write)
    types = {branch.get("type") for branch in Schemas(function.guide).argument(key)}
    if not calls.eager and (text := (yield from _read_unclosed(scanner, function, key))) is not None:
        calls.write(json.dumps(text, ensure_ascii=False))
    elif types == {"string"} and not (yield from scanner.comes("{", "[", QUOTE, '"', "'", "null")):
        calls.write(json.dumps((yield from _read_word(scanner)), ensure_ascii=False))
    else:
        yield from _copy_value(scanner, calls.write, _MAX_DEPTH - 1)


def _read_unclosed(scanner: Scanner, function: Function, key: str) -> Reading[str | None]:
    """Read a string that lacks its closing quote, if one comes that runs on into another argument."""
    start = scanner.mark()
    if (yield from scanner.follows(QUOTE)):
        pieces: list[str] = []
        marker = yield from scanner.until(_STRING_ENDS, pieces.append)
        if marker and (yield from scanner.ahead(_lacks_quote(scanner, marker))):
            text, others = "".join(pieces), function.parameters.get("properties", {}).keys() - {key}
            if found := next((each for each in _NEXT_KEY.finditer(text) if each[1] in others), None):
                scanner.rewind(start)
                yield from scanner.follows(QUOTE)
                yield from scanner.accept(text[: found.start()])
                return text[: found.start()]
    scanner.rewind(start)
    return None


def _lacks_quote(scanner: Scanner, marker: str) -> Reading[bool]:
    """Whether the marker that a string has come to is the call's end, or a quote that opens another string."""
    if marker != QUOTE:
        return (yield from _is_last(scanner, marker))
    yield from scanner.accept(QUOTE)
    return not (yield from scanner.comes(",", "}", CLOSER))


def _copy_value(scanner: Scanner, sink: Sink, depth: int) -> Reading[None]:
    """As JSON, which may also be how it is written. A word that spells no other value is a string."""
    if not depth:
        raise Malformed
    if (yield from scanner.follows("{")):
        yield from _copy_items(scanner, sink, "{}", lambda: _copy_member(scanner, sink, depth - 1))
    elif (yield from scanner.follows("[")):
        yield from _copy_items(scanner, sink, "[]", lambda: _copy_value(scanner, sink, depth - 1))
    elif (yield from scanner.comes(QUOTE, '"', "'")):
        yield from _copy_string(scanner, sink)
    else:
        word = yield from _read_word(scanner)
        try:
            sink(as_json(word))
        except Malformed:
            sink(json.dumps(word, ensure_ascii=False))


def _read_word(scanner: Scanner) -> Reading[str]:
    word = (yield from scanner.word(_WORD)).strip()
    if not word or not (yield from scanner.peek()):  # or it may have been cut short
        raise Malformed
    return word


def _copy_items(scanner: Scanner, sink: Sink, brackets: str, copy_item: Callable[[], Reading[None]]) -> Reading[None]:
    """The rest of an object or an array. The end of the call closes it too."""
    sink(brackets[0])
    comma = ""
    while not (yield from scanner.follows(brackets[1])) and not (yield from scanner.comes(CLOSER)):
        sink(comma)
        yield from copy_item()
        if not (yield from scanner.follows(",")) and not (yield from scanner.comes(brackets[1], CLOSER)):
            raise Malformed
        comma = ", "
    sink(brackets[1])


def _copy_member(scanner: Scanner, sink: Sink, depth: int) -> Reading[None]:
    yield from _copy_key(scanner, sink)
    yield from _copy_value(scanner, sink, depth)


def _copy_key(scanner: Scanner, sink: Sink) -> Reading[str]:
    if (yield from scanner.comes(QUOTE, '"', "'")):
        pieces: list[str] = []
        yield from _copy_string(scanner, pieces.append)
        key: str = json.loads("".join(pieces))
    else:
        yield from scanner.spaces()
        key = (yield from scanner.word(_KEY)).strip()
    yield from scanner.expect(":")
    sink(f"{json.dumps(key, ensure_ascii=False)}: ")
    return key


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
