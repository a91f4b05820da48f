"""Calls written as Python."""

import ast
import json
import re
import secrets
from collections.abc import Sequence

from canter.text.rules import Rules, either, literal
from canter.text.scanner import Malformed, Reading, Scanner
from canter.text.template.messages import Message
from canter.text.tools.calls import CallFormat, Calls, Conversation, parse_json, read_list, read_value, write_calls
from canter.text.tools.function import NAME, Function

_KEY = re.compile(r"[^\s=,()]*")


class Lfm(CallFormat):
    """`<|tool_call_start|>[f(x=1), g(y="z")]<|tool_call_end|>`: LFM2. A value is JSON or a Python literal."""

    opener, closer = markers = "<|tool_call_start|>", "<|tool_call_end|>"

    def __init__(self) -> None:
        # Only a template can make a control token, so earlier calls carry stand-ins that no user could guess.
        self._stand_ins = secrets.token_hex(16), secrets.token_hex(16)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from read_list(scanner, lambda: _read_call(scanner, calls))
        yield from scanner.follows(self.closer)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        call = rules.rule(either(f'{literal(f.name)} "(" {_arguments_grammar(rules, f)} ")"' for f in functions))
        more = f'(", " {call})*' if parallel else ""
        return f'"[" {call} {more} "]" {literal(self.closer)}'

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        """The template lists the tools, but not every version of it renders earlier calls."""
        return [write_calls(message, self._write) for message in messages], tools

    def template(self, source: str) -> str:
        swaps = (f"replace({old!r}, {new!r})" for old, new in zip(self._stand_ins, self.markers, strict=True))
        return "{% filter " + " | ".join(swaps) + " %}" + source.removesuffix("\n") + "{% endfilter %}"

    def _write(self, calls: Sequence[Message]) -> str:
        listed = ", ".join(f"{call['name']}({_write_arguments(call['arguments'])})" for call in calls)
        return f"[{listed}]".join(self._stand_ins)


def _write_arguments(arguments: object) -> str:
    if not isinstance(arguments, dict):
        return str(arguments)
    return ", ".join(
        f"{key}={value if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)}"
        for key, value in arguments.items()
    )


def _read_call(scanner: Scanner, calls: Calls) -> Reading[None]:
    yield from scanner.spaces()
    calls.name((yield from scanner.word(NAME)))
    yield from scanner.expect("(")
    calls.write("{")
    comma = ""
    while not (yield from scanner.follows(")")):
        key = yield from scanner.word(_KEY)
        yield from scanner.expect("=")
        calls.write(f"{comma}{json.dumps(key)}: {_as_json((yield from read_value(scanner)))}")
        comma = ", "
        yield from scanner.follows(",")
    calls.write("}")
    calls.finish()


def _as_json(text: str) -> str:
    try:
        parse_json(text)
    except Malformed:
        try:
            return json.dumps(ast.literal_eval(text), allow_nan=False)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):  # all that literal_eval documents
            raise Malformed from None
    return text


def _arguments_grammar(rules: Rules, function: Function) -> str:
    """Built from the last argument: `first` is the rest when none has come yet, and `later` when commas are due."""
    first = later = ""
    for key in reversed(function.keys(_KEY)):
        boolean = function.branches(key) == [{"type": "boolean"}]
        value = '("True" | "False")' if boolean else rules.rule(function.value_grammar(key))
        argument = f"{literal(key + '=')} {value}"
        if key in function.required:
            first, later = rules.rule(f"{argument} {later}"), rules.rule(f'", " {argument} {later}')
        else:
            first = rules.rule(f"{argument} {later} | {first}" if first else f"({argument} {later})?")
            later = rules.rule(f'(", " {argument})? {later}')
    return first
