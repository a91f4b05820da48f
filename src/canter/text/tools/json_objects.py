"""The formats whose arguments are one JSON object."""

import json
from collections.abc import Sequence
from itertools import groupby

from canter.text.rules import Rules, either, literal
from canter.text.scanner import Malformed, Reading, Scanner
from canter.text.template.messages import Message, text_of
from canter.text.tools.calls import BlockGrammar, CallFormat, Calls, Conversation, read_list, skip_closer, write_calls
from canter.text.tools.function import NAME, Function
from canter.text.tools.literals import copy_literal, parse_literal, read_literal
from canter.text.tools.value_grammar import ValueGrammar

_TO_NAME = '{"name": "'
_FENCE = "```"


class Hermes(CallFormat):
    """`<tool_call>\\n{"name": "f", "arguments": {"x": 1}}\\n</tool_call>`: Hermes, Qwen2.5, Qwen3 and many more."""

    opener, closer = markers = "<tool_call>", "</tool_call>"
    heads = (f"{opener}\n{_TO_NAME}",)
    initials = ("{", _FENCE, "<tools>")  # Qwen2.5-Coder borrows the tag that its tools are listed in

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        marked = yield from scanner.follows(self.opener)
        borrowed = yield from scanner.follows("<tools>")
        yield from read_objects(scanner, calls, marked=marked)
        yield from skip_closer(scanner, "</tools>" if borrowed else self.closer)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        call = _from_name(_after_names(rules, functions, "arguments"))
        return BlockGrammar(f'{call} "\\n" {literal(self.closer)}')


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

    opener = "<|python_tag|>"
    heads = (opener + _TO_NAME,)
    initials = ("{",)
    needs_opener = False
    separators = (";", "{")
    markers = (opener,)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        marked = yield from scanner.follows(self.opener)
        yield from read_objects(scanner, calls, marked=marked)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        after_names = _after_names(rules, functions, "parameters")
        call = rules.rule(_from_name(after_names))
        more = f"({literal('; ' + _TO_NAME)} {call})*" if parallel else ""
        # In the lexemes of any JSON object, so that the lexer can still tell a call from a JSON answer
        named = either(f"{literal(json.dumps(name, ensure_ascii=False))} {rest}" for name, rest in after_names.items())
        return BlockGrammar(f"{call} {more}", unmarked=f'"{{" "\\"name\\"" ": " {named} {more}')


class MistralList(CallFormat):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]`: Mistral 7B and Nemo."""

    opener = "[TOOL_CALLS]"
    heads: tuple[str, ...] = (f"{opener}[{_TO_NAME}", f"{opener} [{_TO_NAME}")
    initials: tuple[str, ...] = ("[", _FENCE)
    markers: tuple[str, ...] = (opener,)

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        marked = yield from scanner.follows(self.opener)
        yield from _maybe_fenced(scanner, read_list(scanner, lambda: _read_object(scanner, calls, marked)))

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        call = rules.rule(_from_name(_after_names(rules, functions, "arguments")))
        more = f"({literal(', ' + _TO_NAME)} {call})*" if parallel else ""
        return BlockGrammar(f'{call} {more} "]"')


class MistralArgs(CallFormat):
    """`[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}`, in later models without the id: Mistral Small 3.2 onwards."""

    opener = "[TOOL_CALLS]"
    heads = (opener,)
    markers = (opener, "[CALL_ID]", "[ARGS]")

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.expect(self.opener)
        yield from scanner.spaces()
        function = calls.name((yield from scanner.word(NAME)))
        if (yield from scanner.follows("[CALL_ID]")):
            yield from scanner.word(NAME)
        yield from scanner.follows("[ARGS]")
        yield from read_after_name(scanner, calls, function, self.opener)

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        between = rules.rule('("[CALL_ID]" /[a-zA-Z0-9]{9}/)? "[ARGS]"')
        calls = (f"{literal(each.name)} {between} {ValueGrammar(rules, each).arguments()}" for each in functions)
        return BlockGrammar(either(calls))


def read_objects(scanner: Scanner, calls: Calls, *, marked: bool) -> Reading[None]:
    """One call or several, perhaps in Markdown's fence. With `marked`, an opener has said that they are calls."""

    def objects() -> Reading[None]:
        yield from _read_object(scanner, calls, marked)
        while (yield from scanner.follows(";")) or (yield from scanner.comes("{")):
            yield from _read_object(scanner, calls, marked)

    return _maybe_fenced(scanner, objects())


def read_after_name(scanner: Scanner, calls: Calls, function: Function, *ends: str) -> Reading[None]:
    """The rest of a call that is only its arguments. If none is required, one of `ends` or the answer's may come."""
    over = (yield from scanner.comes(*ends)) or ((yield from scanner.ahead(scanner.ends())) and not scanner.cut)
    if function.parameters.get("required") or not over:
        yield from _maybe_fenced(scanner, _read_arguments(scanner, calls))
    yield from _finish(scanner, calls)


def _maybe_fenced(scanner: Scanner, reader: Reading[None]) -> Reading[None]:
    if fenced := (yield from scanner.follows(_FENCE)):
        yield from scanner.accept("json")
    yield from reader
    if fenced:
        yield from skip_closer(scanner, _FENCE)


def _read_object(scanner: Scanner, calls: Calls, marked: bool) -> Reading[None]:
    """An object with a name and arguments, in either order."""
    yield from scanner.expect("{")
    yield from scanner.accept("{")  # some of Qwen2.5's templates show a call in doubled braces
    has_arguments = takes_arguments = False
    while not (yield from scanner.comes("}")):
        key = parse_literal((yield from read_literal(scanner)))
        if key not in ("name", "arguments", "parameters", "id", "type"):
            raise Malformed
        yield from scanner.expect(":")
        if key in ("arguments", "parameters"):
            has_arguments = True
            yield from _read_arguments(scanner, calls)
        else:
            value = parse_literal((yield from read_literal(scanner)))
            if key == "name":
                takes_arguments = bool(calls.name(value).parameters.get("properties"))
        if not (yield from scanner.follows(",")):
            break
    if not marked and takes_arguments and not has_arguments:  # a JSON answer that happens to hold a tool's name
        raise Malformed
    closed = yield from scanner.follows("}")
    if not closed and not (has_arguments and (yield from scanner.comes("]", "</"))):  # the list or the block ends
        raise Malformed
    yield from _finish(scanner, calls)


def _finish(scanner: Scanner, calls: Calls) -> Reading[None]:
    calls.finish()
    while (yield from scanner.follows("}")):  # models miscount them
        calls.begin()


def _read_arguments(scanner: Scanner, calls: Calls) -> Reading[None]:
    if (yield from scanner.follows("null")):
        return
    if (yield from scanner.comes("{")):
        yield from copy_literal(scanner, calls.write)
    elif (yield from scanner.comes('"')):
        calls.write((yield from read_literal(scanner)))
    else:
        raise Malformed


def _after_names(rules: Rules, functions: Sequence[Function], key: str) -> dict[str, str]:
    """The rest of each tool's object."""
    before = f'", " {literal(json.dumps(key))} ": "'
    return {each.name: f'{before} {ValueGrammar(rules, each).arguments()} "}}"' for each in functions}


def _from_name(after_names: dict[str, str]) -> str:
    return either(f'{literal(name)} "\\"" {rest}' for name, rest in after_names.items())
