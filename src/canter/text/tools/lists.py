"""The formats that write their calls as Mistral's JSON list, under other tags."""

import json
from collections.abc import Sequence
from itertools import product

from canter.text.rules import Rules, literal
from canter.text.scanner import Reading, Scanner
from canter.text.template.messages import Message
from canter.text.tools.calls import BlockGrammar, Calls, WrittenIntoContent, skip_closer
from canter.text.tools.function import Function
from canter.text.tools.json_objects import Hermes, MistralList


def _without_word(word: str) -> str:
    """Calls on a string in Jinja that remove `word` where it stands alone. `join` puts a line break at each end."""
    gaps = product(" \n", repeat=2)
    return r".join(['\n', '\n'])" + "".join(f".replace({one + word + other!r}, {one + other!r})" for one, other in gaps)


_NEMOTRON_CHANGES = {
    # It heeds only "/no_think" in a message, and would have a continued answer go on inside reasoning.
    "namespace(enable_thinking=true)": "namespace(enable_thinking=enable_thinking != false and add_generation_prompt)",
    # It would put a last answer that is finished inside the next one's reasoning.
    "if messages[-1]['role'] == 'assistant'": "if messages[-1]['role'] == 'assistant' and not add_generation_prompt",
    # It would find its switches inside a path or an address, and take them out.
    "'/think' in content": "'/think' in (content or '').split()",
    "'/no_think' in content": "'/no_think' in (content or '').split()",
    ".replace('/think', '')": _without_word("/think"),
    ".replace('/no_think', '')": _without_word("/no_think"),
}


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
        for old, new in _NEMOTRON_CHANGES.items():
            source = source.replace(old, new)
        return source


class GraniteList(WrittenIntoContent, MistralList):
    """`<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]`: Granite 3."""

    opener = "<|tool_call|>"
    heads = (f'{opener}[{{"name": "',)
    initials = (*MistralList.initials, Hermes.opener)  # Granite 3.1 writes that tag in place of its token
    markers = (opener,)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        borrowed = yield from scanner.follows(Hermes.opener)
        yield from super().read(scanner, calls)
        if borrowed:
            yield from skip_closer(scanner, Hermes.closer)

    def write(self, calls: Sequence[Message]) -> str:
        listed = [{key: call[key] for key in ("name", "arguments")} for call in calls]
        return self.stand_ins[0] + json.dumps(listed, ensure_ascii=False)
