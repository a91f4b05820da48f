"""Calls written as Python."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from canter.text.rules import Rules, either, literal
from canter.text.scanner import Reading, Scanner
from canter.text.template.messages import Message
from canter.text.tools.any_order import Member
from canter.text.tools.calls import BlockGrammar, CallFormat, Calls, Conversation, read_list, skip_closer, write_calls
from canter.text.tools.function import NAME, Function
from canter.text.tools.literals import as_json, read_literal
from canter.text.tools.value_grammar import ValueGrammar

_KEY = re.compile(r"[^\s=,()]*")


class Lfm(CallFormat):
    """`<|tool_call_start|>[f(x=1), g(y="z")]<|tool_call_end|>`: LFM2. A value is JSON or a Python literal."""

    opener, closer = markers = "<|tool_call_start|>", "<|tool_call_end|>"
    heads = (f"{opener}[",)
    initials = ("[",)

    def __init__(self) -> None:
        # Only a template can make a control token, so earlier calls carry stand-ins that no user could guess.
        self._stand_ins = secrets.token_hex(16), secrets.token_hex(16)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.follows(self.opener)
        yield from read_list(scanner, lambda: _read_call(scanner, calls))
        yield from skip_closer(scanner, self.closer)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        call = rules.rule(either(f'{literal(each.name)} "(" {_arguments_grammar(rules, each)}' for each in functions))
        more = f'(", " {call})*' if parallel else ""
        return BlockGrammar(f'{call} {more} "]" {literal(self.closer)}')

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
        yield from scanner.spaces()
        key = yield from scanner.word(_KEY)
        yield from scanner.expect("=")
        value = as_json((yield from read_literal(scanner)))
        calls.write(f"{comma}{json.dumps(key, ensure_ascii=False)}: {value}")
        comma = ", "
        yield from scanner.follows(",")
    calls.write("}")
    calls.finish()


def _arguments_grammar(rules: Rules, function: Function) -> str:
    """Through the closing bracket."""
    values = ValueGrammar(rules, function, python=True)

    def member(key: str, schema: Any) -> Member:
        value = values.value(schema)
        return Member(start=f'{key} "="', more=f'{value} ", "', last=f'{value} ")"')

    return values.one_by_one(_KEY, member, first="", none='")"')
