"""A conversation in OpenAI's shape, checked."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from canter.errors import RequestError

Message: TypeAlias = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # templates differ on what they call it
_TEXT_PARTS = ("text", "input_text", "output_text")
_MAX_DEPTH = 100
_ARGUMENTS_DEPTH = 8  # room for what lies around a call's arguments: the conversation, a message, its calls and so on


def json_copy(value: Any, change: Callable[[str], str] = str, depth: int = 0) -> Any:
    """A copy made of JSON's types alone, so that a template reaches no other object, with each string changed."""
    if depth > _MAX_DEPTH:
        raise RequestError(f"Messages and tools may nest at most {_MAX_DEPTH} deep.")
    if isinstance(value, str):
        return change(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {json_copy(key, change, depth + 1): json_copy(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [json_copy(item, change, depth + 1) for item in value]
    if hasattr(value, "model_dump"):  # a message from an SDK
        return json_copy(value.model_dump(), change, depth + 1)
    raise RequestError(f"Messages and tools must be made of JSON values, not {type(value).__name__}.")


def checked_messages(given: Any) -> list[Message]:
    """A copy with no null fields and with parts of one type. Each call has its arguments parsed, and its own id."""
    given = json_copy(given)
    if not isinstance(given, list) or not given:
        raise RequestError("messages must be a list of at least one message.", "messages")
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(given)]
    # A client cannot take back what is already history, so half a character there must not be refused.
    replies = [index for index, message in enumerate(messages) if message["role"] in ("assistant", "tool")]
    history = replies[-1] + 1 if replies else 0
    messages[:history] = json_copy(messages[:history], _without_lone_surrogates)
    _pair_results_with_calls(messages)
    return messages


def _without_lone_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise RequestError(f"{where} must have a role, one of {', '.join(ROLES)}.", "messages")
    message = {field: value for field, value in given.items() if value is not None}
    if message.get("tool_calls") == []:
        del message["tool_calls"]
    if isinstance(content := message.get("content", ""), list):
        message["content"] = [_text_part(part, where) for part in content]
    elif not isinstance(content, str):
        raise RequestError(f"The content of {where} must be a string or a list of text parts.", "messages")
    if "tool_calls" not in message:
        message.setdefault("content", "")
    elif isinstance(message["tool_calls"], list):
        message["tool_calls"] = [_call(call, where) for call in message["tool_calls"]]
    else:
        raise RequestError(f"The tool_calls of {where} must be a list.", "messages")
    for name in REASONING_FIELDS:
        if name in message:
            return message | {"thinking": message[name], "reasoning_content": message[name]}
    return message


def _text_part(part: Any, where: str) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
        raise RequestError(f"{where} has a content part of type {kind!r}; only text is supported.", "messages")
    return {"type": "text", "text": part["text"]}


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name") or "", str):
        raise RequestError(f"Each tool call of {where} must have a function with a name.", "messages")
    function = {"name": name, "arguments": _arguments(function.get("arguments"))}
    return {**call, "type": call.get("type") or "function", "function": function}


def _arguments(given: Any) -> Any:
    """Text that is not JSON stays as it is: a model wrote it, and may as well see what it wrote."""
    if isinstance(given, str):
        try:
            given = json_copy(json.loads(given.strip() or "null"), depth=_ARGUMENTS_DEPTH)
        except (ValueError, RecursionError, RequestError):
            return given
    return {} if given in (None, "", []) else given


def _pair_results_with_calls(messages: Sequence[Message]) -> None:
    """Give each call an id that no other has, and each result the id of its call.

    A result answers the first waiting call that had its id. With no id it goes by its name, or else by its place.
    """
    ids: set[str] = set()
    answered: set[str] = set()
    waiting: dict[tuple[str, ...], deque[str]] = defaultdict(deque)

    def unique(wanted: str) -> str:
        while not wanted or wanted in ids:
            wanted = f"{wanted or 'call'}_{len(ids)}"
        ids.add(wanted)
        return wanted

    def answer(*key: str) -> str | None:
        while waiting[key]:
            if (call_id := waiting[key].popleft()) not in answered:
                answered.add(call_id)
                return call_id
        return None

    for message in messages:
        if "tool_calls" in message:
            waiting.clear()
        for call in message.get("tool_calls", ()):
            given = str(call.get("id") or "")
            call["id"] = unique(given)
            for key in (("id", given), ("name", call["function"]["name"]), ("any",)):
                waiting[key].append(call["id"])
        if message["role"] != "tool":
            continue
        if given := str(message.get("tool_call_id") or ""):
            message["tool_call_id"] = answer("id", given) or given
        else:
            message["tool_call_id"] = answer("name", str(message.get("name"))) or answer("any") or unique("")


def calls_of(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [call for message in messages for call in message.get("tool_calls", ())]


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
