"""Fits a conversation to a template, so that the template neither refuses it nor leaves any of it out.

Templates refuse orders of roles that clients send, and pass over messages in silence. To find out, the template is
first given the conversation with a numbered mark in place of each text. If it raises, or a mark is missing from the
prompt, the conversation is rewritten: with the first series of rewrites that works, less those that it works without.
A conversation that the template takes as it is gets just the prompt that transformers would give it.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from canter.errors import RequestError
from canter.text.template import mistral, rewrites
from canter.text.template.limits import Refusal
from canter.text.template.messages import Message, text_of
from canter.text.template.rewrites import Rewrite

if TYPE_CHECKING:
    from canter.text.template.sandbox import SandboxedTemplate

_PROBE = "Canter"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Fitter:
    """Renders with one template. Each question about its habits is put to it once, when a conversation raises it."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._named_tokens = named_tokens

    def render(self, variables: dict[str, Any]) -> str:
        variables = self._with_known_effort(variables)
        messages, tools = self._adapted(variables["messages"]), variables["tools"]
        if (prompt := self._complete_prompt(messages, variables)) is not None:
            return prompt
        if tools and self._complete_prompt([_said("user", _PROBE)], variables) is None:
            variables = variables | {"tools": [_described(tool) for tool in tools]}
        if (prompt := self._rewritten(messages, variables)) is not None:
            return prompt
        try:  # what the template objects to, or ignores, is not the form of the conversation
            return self._run(messages, variables)
        except Refusal as refusal:
            raise RequestError(f"The chat template refused the conversation: {refusal}", "messages") from refusal

    def _with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """An effort that the template refuses becomes the nearest that it takes, and of two such the higher."""
        if (effort := variables.get("reasoning_effort")) not in _EFFORTS:
            return variables
        asked = _EFFORTS.index(effort)
        nearest = min(reversed(self._efforts), key=lambda each: abs(_EFFORTS.index(each) - asked), default=effort)
        return variables | {"reasoning_effort": nearest}

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """Mend what the template would write in full, but not as its model knows it."""
        if "'developer'" not in self._source and '"developer"' not in self._source:
            messages = rewrites.developer_as_system(messages)
        messages = [self._with_known_parts(message) for message in messages]
        if mistral.OPENER in self._source:
            if any(message["role"] == "system" for message in messages) and self._puts_system_last:
                messages = rewrites.systems_into_last_user(messages)
            messages = rewrites.open_with_user(messages)
        return messages

    def _with_known_parts(self, message: Message) -> Message:
        if not isinstance(message.get("content"), list) or (message["role"] == "user" and self._takes_parts):
            return message
        return message | {"content": text_of(message)}

    def _rewritten(self, messages: list[Message], variables: dict[str, Any]) -> str | None:
        for series in rewrites.SERIES:
            changed, needed = _apply(series, messages)
            if (prompt := self._complete_prompt(changed, variables)) is None:
                continue
            for rewrite in reversed(needed):
                fewer = [other for other in needed if other is not rewrite]
                if (plainer := self._complete_prompt(_apply(fewer, messages)[0], variables)) is not None:
                    prompt, needed = plainer, fewer
            return prompt
        return None

    def _complete_prompt(self, messages: list[Message], variables: dict[str, Any]) -> str | None:
        """The prompt, if the template takes these messages and shows all that they say."""
        try:
            if len(messages) > 1 or messages[0]["role"] != "user":
                marks = _Marks()
                one_tool = variables["tools"] and variables["tools"][:1]  # the rest would only take time
                if not marks.all_in(self._run(marks.replace(messages), variables | {"tools": one_tool})):
                    return None
            return self._run(messages, variables)
        except Refusal:
            return None

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if any("tool_calls" in message for message in messages) and self._needs_json_arguments:
            messages = rewrites.with_arguments(messages, _as_json)
        if "length 9" in self._source:
            messages = mistral.with_short_ids(messages)
        if mistral.OPENER in self._source:
            return mistral.render(messages, lambda marked: self._evaluate(marked, variables))
        return self._evaluate(messages, variables)

    def _evaluate(self, messages: list[Message], variables: dict[str, Any]) -> str:
        variables = {**self._named_tokens, "documents": None, **variables, "messages": messages}
        try:
            return self._template.render(variables)
        except Refusal:
            if variables["tools"] is not None or "for tool in tools" not in self._source:
                raise
            return self._template.render(variables | {"tools": []})

    def _probe(self, *messages: Message, **variables: Any) -> str:
        try:
            return self._evaluate(list(messages), {"tools": None, "add_generation_prompt": True, **variables})
        except Refusal:
            return ""

    @cached_property
    def _template(self) -> "SandboxedTemplate":
        from canter.text.template.sandbox import SandboxedTemplate  # a plain prompt starts without Jinja

        return SandboxedTemplate(self._source)

    @cached_property
    def _efforts(self) -> list[str]:
        return [effort for effort in _EFFORTS if self._probe(_said("user", _PROBE), reasoning_effort=effort)]

    @cached_property
    def _takes_parts(self) -> bool:
        def prompt(*texts: str) -> str:
            return self._probe(_said("user", [{"type": "text", "text": text} for text in texts]))

        return prompt(_PROBE) == self._probe(_said("user", _PROBE)) and _PROBE in prompt("Hi", _PROBE)

    @cached_property
    def _puts_system_last(self) -> bool:
        """Whether the system message goes into the user's last. Such templates lose it unless that ends the chat."""
        roles = ("system", "user", "assistant", "user")
        prompt = self._probe(*(_said(role, f"{_PROBE}{index}") for index, role in enumerate(roles)))
        return f"{_PROBE}0\n\n{_PROBE}3" in prompt

    @cached_property
    def _needs_json_arguments(self) -> bool:
        """Whether the template wants arguments written out already. Given a dict it fails, or prints Python."""

        def prompt(arguments: Any) -> str:
            call = {"id": "a00000000", "type": "function", "function": {"name": "probe", "arguments": arguments}}
            return self._probe(_said("user", _PROBE), _said("assistant", "") | {"tool_calls": [call]})

        arguments = {_PROBE: 1}
        parsed, written = prompt(arguments), prompt(_as_json(arguments))
        return _as_json(arguments) in written and (not parsed or repr(arguments) in parsed)


class _Marks:
    """Numbers that stand for a conversation's texts. Digits come through JSON, trimming and changes of case."""

    def __init__(self) -> None:
        self._secret = str(secrets.randbits(64))
        self._made: set[str] = set()

    def replace(self, messages: list[Message]) -> list[Message]:
        marked = [one | {"content": self._content(one["content"])} if "content" in one else one for one in messages]
        return rewrites.with_arguments(marked, self._arguments)

    def all_in(self, prompt: str) -> bool:
        return self._made <= set(re.findall(self._secret + r"\d{9}", prompt))

    def _content(self, content: str | list[Message]) -> str | list[Message]:
        if isinstance(content, list):
            return [part | {"text": self._content(part["text"])} for part in content]
        return self._new() if content.strip() else content

    def _arguments(self, arguments: Any) -> Any:
        if isinstance(arguments, dict):
            return {"value": self._new()}
        return [self._new()] if isinstance(arguments, list) else self._new()

    def _new(self) -> str:
        self._made.add(mark := f"{self._secret}{len(self._made):09}")
        return mark


def _apply(series: Sequence[Rewrite], messages: list[Message]) -> tuple[list[Message], list[Rewrite]]:
    """The messages after these rewrites, and the rewrites that changed something."""
    used = []
    for rewrite in series:
        if (changed := rewrite(messages)) != messages:
            used.append(rewrite)
        messages = changed
    return messages, used


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _described(tool: Any) -> Any:
    """A tool with the fields that OpenAI's API lets a client leave out."""
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict):
        parameters = parameters | {"properties": parameters.get("properties") or {}}
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}
