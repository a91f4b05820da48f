"""Calls written as Python."""

import json
import re
from collections.abc import Sequence
from typing import Any

from canter.text.rules import Rules, either, literal
from canter.text.scanner import Reading, Scanner
from canter.text.template.messages import Message
from canter.text.tools.any_order import Member
from canter.text.tools.calls import (
    BlockGrammar,
    Calls,
    WrittenIntoContent,
    read_list,
    skip_closer,
)
from canter.text.tools.function import NAME, Function
from canter.text.tools.literals import as_json, read_literal
from canter.text.tools.value_grammar import ValueGrammar

_KEY = re.compile(r"[^\s=,()]*")


class Lfm(WrittenIntoContent):
    """`<|tool_call_start|>[f(x=1), g(y="z")]<|tool_call_end|>`: LFM2. A value is JSON or a Python literal."""

    opener, closer = markers = "<|tool_call_start|>", "<|tool_call_end|>"
    heads = (f"{opener}[",)
    initials = ("[",)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.follows(self.opener)
        yield from read_list(scanner, lambda: _read_call(scanner, calls))
        yield from skip_closer(scanner, self.closer)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        call = rules.rule(either(f'{literal(each.name)} "(" {_arguments_grammar(rules, each)}' for each in functions))
        more = f'(", " {call})*' if parallel else ""
        return BlockGrammar(f'{call} {more} "]" {literal(self.closer)}')

    def write(self, calls: Sequence[Message]) -> str:
        listed = ", ".join(f"{call['name']}({_write_arguments(call['arguments'])})" for call in calls)
        return f"[{listed}]".join(self.stand_ins)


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
