"""The formats whose arguments are one JSON object."""

import json
from collections.abc import Sequence
from itertools import groupby

from canter.text.rules import Rules, either, literal
from canter.text.scanner import Malformed, Reading, Scanner
from canter.text.template.messages import Message, text_of
from canter.text.tools.calls import (
    CallFormat,
    Calls,
    Conversation,
    copy_value,
    parse_json,
    read_list,
    read_value,
    write_calls,
)
from canter.text.tools.function import NAME, Function


class Hermes(CallFormat):
    """`<tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>`: Hermes, Qwen2.5, Qwen3 and many more."""

    opener, closer = markers = "<tool_call>", "</tool_call>"

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from _read_call(scanner, calls)
        yield from scanner.follows(self.closer)  # small models forget it

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        call = rules.rule(f'"\\n" {_call_grammar(rules, functions, "arguments")} "\\n" {literal(self.closer)}')
        return f'{call} ("\\n" {literal(self.opener)} {call})*' if parallel else call


class Generic(Hermes):
    """For a template that knows no tools: they are described in the system message, and results come from the user."""

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        plain: list[Message] = []
        for from_tool, group in groupby(messages, lambda message: message["role"] == "tool"):
            if from_tool:
                results = (f"<tool_response>\n{text_of(message)}\n</tool_response>" for message in group)
                plain.append({"role": "user", "content": "\n".join(results)})
            else:
                plain += (write_calls(message, self._write) for message in group)
        if tools:
            system = text_of(plain.pop(0)) + "\n\n" if plain[0]["role"] in ("system", "developer") else ""
            plain.insert(0, {"role": "system", "content": system + self._describe(tools)})
        return plain, ()

    def _describe(self, tools: Sequence[Message]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = {"name": "the tool's name", "arguments": {"an argument": "its value"}}
        # The example comes last, so that a small model sees a turn end after a call, and does not repeat its own.
        return (
            f"You can call these tools, each given with the JSON Schema of its arguments:\n{listed}\n\n"
            "If no tool is needed, just answer. Results come back between <tool_response> tags. "
            f"To call a tool, write this, once for each call:\n{self._write([example])}"
        )

    def _write(self, calls: Sequence[Message]) -> str:
        objects = (json.dumps({key: call[key] for key in ("name", "arguments")}, ensure_ascii=False) for call in calls)
        return "\n".join(f"{self.opener}\n{text}\n{self.closer}" for text in objects)


class Llama(CallFormat):
    """`{"name": "f", "parameters": {"x": 1}}` as the whole answer: Llama 3.1 to 3.3."""

    opener = ""
    _tag = "<|python_tag|>"
    markers = (_tag,)
    initials = either(map(literal, ("{", _tag)))

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.accept(";" if calls.count else self._tag)
        yield from _read_call(scanner, calls)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        call = rules.rule(_call_grammar(rules, functions, "parameters"))
        return f"{literal(self._tag)}? {call}" + (f' ("; " {call})*' if parallel else "")

    def conversation(self, messages: Sequence[Message], tools: Sequence[Message]) -> Conversation:
        """The template refuses a message with several calls."""
        single: list[Message] = []
        for message in messages:
            single += [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
        return single, tools


class MistralList(CallFormat):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`: Mistral 7B and Nemo."""

    opener = "[TOOL_CALLS]"
    markers = (opener,)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from read_list(scanner, lambda: _read_call(scanner, calls))

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        call = rules.rule(_call_grammar(rules, functions, "arguments"))
        return f'" "? "[" {call} (", " {call})* "]"' if parallel else f'" "? "[" {call} "]"'


class MistralArgs(CallFormat):
    """`[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}`, in later models without the id: Mistral Small 3.2 onwards."""

    opener = "[TOOL_CALLS]"
    markers = (opener, "[CALL_ID]", "[ARGS]")

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        calls.name((yield from scanner.word(NAME)))
        if (yield from scanner.follows("[CALL_ID]")):
            yield from scanner.word(NAME)
        yield from scanner.expect("[ARGS]")
        yield from _read_arguments(scanner, calls)
        calls.finish()

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        between = rules.rule('("[CALL_ID]" /[a-zA-Z0-9]{9}/)? "[ARGS]"')
        call = rules.rule(either(f"{literal(f.name)} {between} {rules.rule(f.grammar(f.schema()))}" for f in functions))
        return f"{call} ({literal(self.opener)} {call})*" if parallel else call


def _read_call(scanner: Scanner, calls: Calls) -> Reading[None]:
    """An object with a name and arguments, in either order."""
    yield from scanner.expect("{")
    while True:
        key = parse_json((yield from read_value(scanner)))
        if key not in ("name", "arguments", "parameters", "id", "type"):
            raise Malformed
        yield from scanner.expect(":")
        if key in ("arguments", "parameters"):
            yield from _read_arguments(scanner, calls)
        else:
            value = parse_json((yield from read_value(scanner)))
            if key == "name":
                calls.name(value)
        if not (yield from scanner.follows(",")):
            break
    yield from scanner.expect("}")
    calls.finish()


def _read_arguments(scanner: Scanner, calls: Calls) -> Reading[None]:
    yield from scanner.spaces()
    if (yield from scanner.peek()) != "{":
        raise Malformed
    yield from copy_value(scanner, calls.write)


def _call_grammar(rules: Rules, functions: Sequence[Function], key: str) -> str:
    """Each call is one schema, braces and all, so that the lexer can still tell it from a JSON answer."""

    def call(function: Function) -> str:
        properties = {"name": {"const": function.name}, key: function.schema(f"/properties/{key}")}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return rules.rule(function.grammar(schema))

    return either(map(call, functions))
