"""The formats that write their calls as Mistral's JSON list, under other tags."""

import json
from collections.abc import Sequence

from canter.text.rules import Rules, literal
from canter.text.scanner import Reading, Scanner
from canter.text.template.messages import Message
from canter.text.tools.calls import BlockGrammar, Calls, WrittenIntoContent, skip_closer
from canter.text.tools.function import Function
from canter.text.tools.json_objects import MistralList


class NemotronList(MistralList):
    """`<TOOLCALL>[{"name": "f", "arguments": {"x": 1}}]</TOOLCALL>`: Nemotron Nano 2."""

    opener, closer = "<TOOLCALL>", "</TOOLCALL>"
    heads = (f'{opener}[{{"name": "',)
    markers = (opener, closer)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from super().read(scanner, calls)
        yield from skip_closer(scanner, self.closer)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        return BlockGrammar(f"{super().grammar(rules, functions, parallel).from_name} {literal(self.closer)}")

    def template(self, source: str) -> str:
        """Its template heeds only "/no_think" in a message, and not the variable by which others are told."""
        return source.replace("namespace(enable_thinking=true)", "namespace(enable_thinking=enable_thinking != false)")


class GraniteList(WrittenIntoContent, MistralList):
    """`<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]`: Granite 3."""

    opener = "<|tool_call|>"
    heads = (f'{opener}[{{"name": "',)
    markers = (opener,)

    def write(self, calls: Sequence[Message]) -> str:
        listed = [{key: call[key] for key in ("name", "arguments")} for call in calls]
        return self.stand_ins[0] + json.dumps(listed, ensure_ascii=False)
