"""Where Mistral's templates fall short of mistral-common, which made the prompts that its models were trained on."""

import hashlib
import re
import secrets
from collections.abc import Callable

from canter.text.template.messages import Message, text_of

OPENER = "[TOOL_CALLS]"


def with_short_ids(messages: list[Message]) -> list[Message]:
    """The models take ids of exactly nine letters and digits."""

    def shortened(holder: Message, field: str) -> Message:
        if re.fullmatch("[A-Za-z0-9]{9}", holder[field]):
            return holder
        return holder | {field: hashlib.sha256(ascii(holder[field]).encode()).hexdigest()[:9]}

    changed = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        changed.append(shortened(message, "tool_call_id") if message["role"] == "tool" else message)
    return changed


def render(messages: list[Message], template: Callable[[list[Message]], str]) -> str:
    """Render with the text beside a message's calls just before them, which not every template does.

    A message of its own would end in EOS, and so teach the model to stop where it should call. So the template is
    given a mark in the first call's name, and the text then goes before the opener that precedes the mark.
    """
    mark, texts, marked = secrets.token_hex(16), [], []
    for position, message in enumerate(messages):
        if message["role"] == "assistant" and "tool_calls" in message and (text := text_of(message)):
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": mark + first["function"]["name"]}
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
            texts.append(text)
        # The templates list the tools before every message that equals the user's last, so no two may be equal.
        marked.append(message | {"position": position})

    *heads, tail = template(marked).split(mark)
    if len(heads) != len(texts) or not all(OPENER in head for head in heads):
        return template(messages)  # another kind of template
    parts = []
    for head, text in zip(heads, texts, strict=True):
        before, _, after = head.rpartition(OPENER)
        space = " " if after.startswith(" ") else ""  # as SentencePiece's templates have before every text
        parts += [before, space, text, OPENER, after]
    return "".join(parts) + tail
