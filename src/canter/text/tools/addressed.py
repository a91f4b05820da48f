"""The formats in which a call is a message, addressed to its tool. They are its body: `channels.py` has the header."""

import json
from collections.abc import Iterable, Mapping, Sequence

from canter.errors import RequestError
from canter.text.channels import BODY, HARMONY, MUSE, Header
from canter.text.rules import Rules
from canter.text.scanner import Reading, Scanner
from canter.text.template.messages import Message, text_of
from canter.text.tools.calls import BlockGrammar, CallFormat, Calls, Conversation
from canter.text.tools.function import Function
from canter.text.tools.json_objects import read_after_name
from canter.text.tools.schemas import Schemas
from canter.text.tools.tagged import Tagged
from canter.text.tools.tagged_grammar import Tags
from canter.text.tools.value_grammar import ValueGrammar


class Harmony(CallFormat):
    """`{"x": 1}`, to `functions.f`: gpt-oss."""

    opener = ""
    heads = ("",)
    markers = ()

    @property
    def openers(self) -> tuple[str, ...]:
        return ()

    def aliases(self, functions: Mapping[str, Function]) -> dict[str, Function]:
        return {**functions, **{f"functions.{name}": function for name, function in functions.items()}}

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from read_after_name(scanner, calls, calls.name(calls.recipient), HARMONY.end)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        (function,) = functions
        return BlockGrammar(ValueGrammar(rules, function).arguments())

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        """The template has one place for what came before a call, which it shows until the turn has its answer."""
        answers = (at for at, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each)
        unanswered = max(answers, default=0)
        folded = [*messages[:unanswered], *map(_text_as_reasoning, messages[unanswered:])]
        return folded, [*map(_with_defaults_as_text, tools)]


def _text_as_reasoning(message: Message) -> Message:
    if "tool_calls" not in message or not text_of(message):
        return message
    thoughts = "\n\n".join(filter(None, [str(message.get("thinking", "")), text_of(message)]))
    return message | {"content": "", "thinking": thoughts, "reasoning_content": thoughts}


def _with_defaults_as_text(tool: Message) -> Message:
    """The template fails on a choice whose default is not a string."""

    def changed(schema: object) -> object:
        if isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf")):
            default = schema.get("default", "")
            return schema if isinstance(default, str) else schema | {"default": json.dumps(default, ensure_ascii=False)}
        return schema

    function = tool["function"]
    if not (properties := (function.get("parameters") or {}).get("properties")):
        return tool
    parameters = function["parameters"] | {"properties": {key: changed(each) for key, each in properties.items()}}
    return tool | {"function": function | {"parameters": parameters}}


class Atem(Tagged):
    """`<atem:invoke name="f"><atem:parameter name="x">1</atem:parameter></atem:invoke>`, wrapped: Muse Glimmer."""

    def __init__(self) -> None:
        opener, name_start = self.initials = "<atem:function_calls>", '<atem:invoke name="'
        tags = Tags(
            openers=(opener, name_start, MUSE.end),  # the last leads to the next call's header
            heads=(f"{opener}\n{name_start}",),
            name_start=name_start,
            name_end='">',
            key_start='<atem:parameter name="',
            key_end='">',
            value_start="",
            value_end="</atem:parameter>",
            closers=("</atem:invoke>", "</atem:function_calls>"),
            padding="",
        )
        super().__init__(tags)
        self.markers = (*self.markers, "<atem:invoke", "<atem:parameter")

    def aliases(self, functions: Mapping[str, Function]) -> dict[str, Function]:
        """The template takes a name with no dot for a namespace too, and the model may write both."""
        return {**{f"{name}.{name}": function for name, function in functions.items() if "." not in name}, **functions}

    def prepare(self, functions: Iterable[Function]) -> None:
        for function in functions:
            if Header(f"to={function.name}").tool is None:
                raise RequestError(f"tools: this model takes {function.name} for a speaker, not for a tool", "tools")
            super().prepare([function])

    def _read_name(self, scanner: Scanner, calls: Calls) -> Reading[Schemas]:
        schemas = yield from super()._read_name(scanner, calls)
        if (yield from scanner.follows(BODY)):  # as it follows the same name in the header
            yield from scanner.follows(self.tags.name_end)
        return schemas
