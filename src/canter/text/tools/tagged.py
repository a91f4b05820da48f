"""The formats that put each argument between tags. Strings go unquoted, so only the schema can say what a value is."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from canter.text.rules import Rules, either, literal, without
from canter.text.scanner import Malformed, Markers, Reading, Scanner, Sink
from canter.text.tools.calls import CallFormat, Calls, parse_json
from canter.text.tools.function import NAME, Function

_KEY = re.compile(r"[^<>\n]*")
_ESCAPE = re.compile(r"\\.")
_STRING, _NULL = {"type": "string"}, {"type": "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write earlier calls
_TYPES = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
}


@dataclass
class Tagged(CallFormat):
    name: tuple[str, str]  # the tags around the function's name
    key: tuple[str, str]
    value: tuple[str, str]
    padding: str  # between a value and each of its tags
    closers: tuple[str, ...]
    gap: str  # between tags, in Lark

    def __post_init__(self) -> None:
        self.opener = "<tool_call>"
        self.markers = (self.opener, *self.key, *self.value, *self.closers)
        self._value_ends = Markers(self.padding + self.value[1], self.value[1])

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.expect(self.name[0])
        function = calls.name((yield from scanner.word(NAME)))
        yield from scanner.expect(self.name[1])
        calls.write("{")
        comma = ""
        while (yield from scanner.follows(self.key[0])):
            key = yield from scanner.word(_KEY)
            yield from scanner.expect(self.key[1])
            if self.value[0]:
                yield from scanner.expect(self.value[0])
            calls.write(f"{comma}{_quoted(key)}: ")
            yield from self._read_value(scanner, calls, function.branches(key))
            comma = ", "
        yield from scanner.expect(self.closers[0])
        calls.write("}")
        calls.finish()
        for closer in self.closers[1:]:
            yield from scanner.follows(closer)

    def _read_value(self, scanner: Scanner, calls: Calls, branches: list[dict[str, Any]]) -> Reading[None]:
        yield from scanner.accept(self.padding)
        if branches == [_STRING]:
            calls.write('"')
            yield from self._copy_text(scanner, lambda text: calls.write(_quoted(text)[1:-1]))
            calls.write('"')
            return
        bracketed = not _is_free_text(branches) and (yield from scanner.peek()) in ("{", "[", '"')
        parts, quotes = [], 0
        while True:  # within a JSON string, the closing tag closes nothing
            pieces: list[str] = []
            end = yield from self._copy_text(scanner, pieces.append)
            parts.append("".join(pieces))
            quotes += _ESCAPE.sub("", parts[-1]).count('"')
            if not bracketed or quotes % 2 == 0:
                break
            parts.append(end)
        calls.write(_typed("".join(parts), branches))

    def _copy_text(self, scanner: Scanner, sink: Sink) -> Reading[str]:
        """Read through a value's closing tag, and return the tag."""
        end = yield from scanner.until(self._value_ends, sink)
        if end is None:
            raise Malformed
        yield from scanner.accept(end)
        return end

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        closers = f" {self.gap} ".join(map(literal, self.closers))
        call = rules.rule(f"{either(self._function_grammar(rules, function) for function in functions)} {closers}")
        return f"{call} ({self.gap} {literal(self.opener)} {call})*" if parallel else call

    def _function_grammar(self, rules: Rules, function: Function) -> str:
        parts = [literal(self.padding + function.name.join(self.name)), self.gap]
        value_start = f"{self.gap} {literal(self.value[0])}" if self.value[0] else literal(self.padding)
        value_end = literal(self.padding + self.value[1])
        for key in function.keys(_KEY):
            branches = function.branches(key)
            if _is_free_text(branches):
                value = rules.terminal(f"{without(self.value[1])} {value_end}")
            elif words := _words(branches):
                value = either(rules.terminal(f"{literal(word)} {value_end}") for word in words)
            else:
                value = f"{rules.rule(function.value_grammar(key))} {value_end}"
            argument = rules.rule(f"{literal(key.join(self.key))} {value_start} {value} {self.gap}")
            parts.append(argument if key in function.required else argument + "?")
        return " ".join(parts)


# <tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>: Qwen3-Coder and Qwen3.5
QWEN_XML = Tagged(
    name=("<function=", ">"),
    key=("<parameter=", ">"),
    value=("", "</parameter>"),
    padding="\n",
    closers=("</function>", "</tool_call>"),
    gap='"\\n"',
)

# <tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>: GLM, from 4.7 without the newlines
GLM = Tagged(
    name=("", ""),
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
    padding="",
    closers=("</tool_call>",),
    gap='"\\n"?',
)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_free_text(branches: list[dict[str, Any]]) -> bool:
    return _STRING in branches and all(branch in (_STRING, _NULL) for branch in branches)


def _words(branches: list[dict[str, Any]]) -> list[str]:
    """The choices of an argument that is only an enumeration of strings."""
    match branches:
        case [{"enum": [*words], **rest}] if rest in ({}, _STRING) and all(isinstance(word, str) for word in words):
            return words
    return []


def _typed(text: str, branches: list[dict[str, Any]]) -> str:
    """As JSON: the value that the text spells, if the schema takes its type, or else the text itself."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    if text not in _words(branches) and (spelled == "null" or not _is_free_text(branches)):
        with suppress(Malformed):
            value = parse_json(spelled)
            types = _TYPES[int if isinstance(value, float) and value.is_integer() else type(value)]
            if any("type" not in branch or branch["type"] in types for branch in branches):
                return spelled
    return _quoted(text)
