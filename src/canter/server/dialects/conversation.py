"""The messages of a `Chat`, in the shape that the backend takes them: OpenAI's.

Clients send the whole conversation each time, so to refuse something in it is to refuse every later turn too. What a
model cannot read is therefore kept as a part of type "unreadable", for which `for_model` writes a note.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Self, TypeAlias

from pydantic import ConfigDict, model_validator

from canter.api.protocol import Chat, Effort, Message
from canter.errors import RequestError
from canter.server.bodies import NO_MEDIA, Body, Many, Object

_INSTRUCTING_ROLES = ("system", "developer")
# Claude Code's first line is for Anthropic's accounts. It differs between conversations, which would share no prefix.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n*")


class Part(Body):
    """A piece of a message, of any type."""

    model_config = ConfigDict(extra="allow")

    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.text is None and self.type in ("text", "input_text", "output_text"):
            raise ValueError("text is required")
        return self


Content: TypeAlias = str | Many[Part]


def to_content(content: str | Sequence[Part]) -> str | list[Object]:
    """How parts join is the template's business."""
    if isinstance(content, str):
        return content
    pieces = [piece for part in content for piece in _read(dict(part))]
    return pieces or ""


def _read(part: Object) -> list[Object]:
    """All the text in a part. Documents, search results and the like hold theirs in parts of their own."""
    match part:
        case {"text": str(text)} | {"refusal": str(text)} | {"type": "text", "data": str(text)}:
            return [text_part(text)]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [text_part(f"[The tool {name} is available.]")]
        case {"source": {"type": "text" | "content"} as source}:  # any other is a medium's bytes or address
            pieces = _read(source)
        case {"content": str(text)} | {"output": str(text)}:
            pieces = [text_part(text)]
        case {"content": inner} | {"output": inner}:
            parts = inner if isinstance(inner, list) else [inner]
            typed = [each for each in parts if isinstance(each, dict) and "type" in each]
            pieces = [piece for each in typed for piece in _read(each)]
        case _:
            pieces = []
    labels = [part.get(name) for name in ("title", "source", "url", "context")]
    heading = [text_part(f"{label}\n") for label in labels if isinstance(label, str)]
    return heading + (pieces or [unreadable(str(part["type"]))])


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def unreadable(kind: str) -> Object:
    return {"type": "unreadable", "kind": kind[:40].removeprefix("input_").removesuffix("_url").replace("_", " ")}


def to_parts(content: str | list[Object]) -> list[Object]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    return content


def with_media(content: str | list[Object], **media: object) -> str | list[Object]:
    """For media that come beside a message's content, not in it. Each keyword is a kind."""
    parts = [unreadable(kind) for kind, given in media.items() if given]
    return parts + to_parts(content) if parts else content


def for_model(chat: Chat, field: str = "messages") -> Chat:
    """The chat as a text model is to read it. `field` is the dialect's name for its messages.

    A lone question, with no history and no tools, is refused if part of it is unreadable: there is no conversation to
    lose, and a program that sends a picture to be described should not get a guess.
    """
    spoken = [message for message in chat.messages if message["role"] not in _INSTRUCTING_ROLES]
    if [message["role"] for message in spoken] == ["user"] and not chat.tools:
        for part in to_parts(spoken[0]["content"]):
            if part["type"] == "unreadable":
                raise RequestError(f"the {part['kind']!r} cannot be read: {NO_MEDIA}", field)
    messages = [{**message, "content": _with_notes(message["content"])} for message in chat.messages]
    if messages and messages[0]["role"] in _INSTRUCTING_ROLES:
        messages[:1] = _without_billing_line(messages[0])
    return replace(chat, messages=messages)


def _with_notes(content: str | list[Object]) -> str | list[Object]:
    if isinstance(content, str):
        return content
    note = "[The {kind} here was left out, as this model cannot read it.]"
    return [text_part(note.format_map(part)) if part["type"] == "unreadable" else part for part in content]


def _without_billing_line(message: Object) -> list[Object]:
    """The message, or none if that line was all of it."""
    parts = to_parts(message["content"])
    line = _BILLING_LINE.match(parts[0]["text"]) if parts else None
    if line is None:
        return [message]
    rest = line.string[line.end() :]
    content = rest if isinstance(message["content"], str) else to_parts(rest) + parts[1:]
    return [message | {"content": content}] if content else []


def tool_call(id: str, name: str, arguments: str | Object) -> Object:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def is_unfinished(messages: Sequence[Message]) -> bool:
    """A conversation that ends with the assistant's words asks for the rest of them."""
    return bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def with_effort(effort: str | None, template_kwargs: Object) -> tuple[bool | None, Object]:
    """Whether to reason, and the template's arguments. Some templates read the level too."""
    if effort is None:
        return None, template_kwargs
    if effort == "none":
        return False, template_kwargs
    return True, {"reasoning_effort": effort} | template_kwargs


class ReasoningSettings(Body):
    effort: Effort | None = None
