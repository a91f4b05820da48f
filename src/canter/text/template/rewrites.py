"""Ways to put a conversation differently. Each keeps all that was said, and leaves its argument unchanged."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from canter.text.template.messages import REASONING_FIELDS, Message, calls_of, text_of

Rewrite: TypeAlias = Callable[[list[Message]], list[Message]]


def fill_in_fields(messages: list[Message]) -> list[Message]:
    """Templates take for granted that an answer has content and reasoning, and a result its function's name."""
    names = {call["id"]: call["function"]["name"] for call in calls_of(messages)}

    def defaults(message: Message) -> Message:
        if message["role"] == "tool":
            return {"content": "", "name": names.get(message["tool_call_id"], "")}
        return {"content": "", "reasoning_content": ""} if message["role"] == "assistant" else {"content": ""}

    return [defaults(message) | message for message in messages]


def join_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": text_of(message)} if "content" in message else message for message in messages]


def developer_as_system(messages: list[Message]) -> list[Message]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def arguments_as_objects(messages: list[Message]) -> list[Message]:
    """For templates that list arguments by name, where a model wrote something else."""
    return with_arguments(messages, lambda given: given if isinstance(given, dict) else {"arguments": given})


def with_arguments(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    def changed(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": [*map(changed, message["tool_calls"])]} if "tool_calls" in message else message
        for message in messages
    ]


def merge_systems(messages: list[Message]) -> list[Message]:
    return _merge_runs(messages, "system")


def later_systems_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, lambda index, message: message["role"] == "system" and index > 0)


def systems_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, lambda _, message: message["role"] == "system")


def systems_into_last_user(messages: list[Message]) -> list[Message]:
    instructions = [text_of(message) for message in messages if message["role"] == "system"]
    if not instructions:
        return messages
    others = open_with_user([message for message in messages if message["role"] != "system"])
    last = max(index for index, message in enumerate(others) if message["role"] == "user")
    while last and others[last - 1]["role"] == "user":
        last -= 1
    others[last] = others[last] | {"content": "\n\n".join([*filter(None, instructions), text_of(others[last])])}
    return others


def one_call_a_message(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result, since such templates take a result to be the last call's."""
    single: list[Message] = []
    later: dict[str, Message] = {}  # the calls that are held back until their results come
    for message in messages:
        if message["role"] != "tool":
            single += later.values()
            later.clear()
        elif message["tool_call_id"] in later:
            single.append(later.pop(message["tool_call_id"]))
        calls = message.get("tool_calls", [])
        single.append(message | {"tool_calls": calls[:1]} if calls else message)
        later |= {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]}
    return [*single, *later.values()]


def text_apart_from_calls(messages: list[Message]) -> list[Message]:
    apart = []
    for message in messages:
        if "tool_calls" in message and text_of(message):
            apart += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            apart.append(message)
    return apart


def stray_results_as_user(messages: list[Message]) -> list[Message]:
    """A result is stray unless it answers one of the calls just before it."""
    stray: set[int] = set()
    waiting: set[str] = set()
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            waiting = {call["id"] for call in calls_of([message])}
        elif message["tool_call_id"] in waiting:
            waiting.remove(message["tool_call_id"])
        else:
            stray.add(index)
            waiting.clear()  # a user's message now lies between the calls and any later result
    return _as_user(messages, lambda index, _: index in stray)


def results_as_user(messages: list[Message]) -> list[Message]:
    return _as_user(messages, lambda _, message: message["role"] == "tool")


def calls_as_text(messages: list[Message]) -> list[Message]:
    def written(message: Message) -> Message:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
        rest = {field: value for field, value in message.items() if field != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [text_of(message), *calls]))}

    return results_as_user([written(message) if "tool_calls" in message else message for message in messages])


def open_with_user(messages: list[Message]) -> list[Message]:
    """An empty message from the user goes before a greeting, or after instructions that stand alone."""
    start = 0
    while start < len(messages) and messages[start]["role"] in ("system", "developer"):
        start += 1
    if start < len(messages) and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def merge_turns(messages: list[Message]) -> list[Message]:
    return _merge_runs(_merge_runs(messages, "user"), "assistant")


def alternate(messages: list[Message]) -> list[Message]:
    """The user and the assistant take turns, with an empty message where one missed its own. Calls are no turn."""
    alternating, last = [], None
    for message in messages:
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] == last:
                alternating.append({"role": "assistant" if last == "user" else "user", "content": ""})
            last = message["role"]
        alternating.append(message)
    return alternating


def empty_as_space(messages: list[Message]) -> list[Message]:
    """For templates that refuse a message with nothing in it."""
    return [
        message if text_of(message) or "tool_calls" in message else message | {"content": " "} for message in messages
    ]


def as_transcript(messages: list[Message]) -> list[Message]:
    """For a template that shows only one message."""
    lines = [f"{message['role']}: {text_of(calls_as_text([message])[0])}" for message in messages]
    return [{"role": "user", "content": "\n\n".join(lines)}]


# In the order in which they apply. The roles are settled before their order is.
_ROLES: tuple[Rewrite, ...] = (
    join_parts,
    developer_as_system,
    arguments_as_objects,
    merge_systems,
    later_systems_as_user,
    stray_results_as_user,
)
_GIVEN_UP: tuple[tuple[Rewrite, ...], ...] = (
    (),
    (text_apart_from_calls,),
    (text_apart_from_calls, systems_as_user),
    (text_apart_from_calls, results_as_user),
    (calls_as_text,),
    (systems_as_user, calls_as_text),
)
_ORDER: tuple[Rewrite, ...] = (
    one_call_a_message,
    open_with_user,
    merge_turns,
    alternate,
    empty_as_space,
    fill_in_fields,
)

# Series of rewrites. Each gives up more of the form that a model may know than the one before it.
SERIES = (*((*_ROLES, *given_up, *_ORDER) for given_up in _GIVEN_UP), (as_transcript,))


def _as_user(messages: list[Message], chosen: Callable[[int, Message], bool]) -> list[Message]:
    moved = [
        {"role": "user", "content": text_of(message)} if chosen(index, message) else message
        for index, message in enumerate(messages)
    ]
    return messages if moved == messages else _merge_runs(moved, "user")


def _merge_runs(messages: list[Message], role: str) -> list[Message]:
    """Make one message of each run of messages in `role`."""
    merged: list[Message] = []
    for merges, group in groupby(messages, lambda message: message["role"] == role and "tool_calls" not in message):
        run = list(group)
        merged += [_merged(run)] if merges and len(run) > 1 else run
    return merged


def _merged(run: Sequence[Message]) -> Message:
    message = run[0] | {"content": "\n\n".join(filter(None, map(text_of, run)))}
    for field in REASONING_FIELDS:
        if thoughts := [str(one[field]) for one in run if one.get(field)]:
            message[field] = "\n\n".join(thoughts)
    return message
