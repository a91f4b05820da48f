"""The items of a Responses conversation, and the messages that they make."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from canter.server.bodies import Body, ByType, Many, Object
from canter.server.dialects.conversation import Content, Part, to_content, to_parts, tool_call
from canter.server.dialects.responses_tools import ResponseTool, Toolbox, offers_of
from canter.server.dialects.tools import custom_arguments


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Many[Part] = Field(default_factory=list)


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: str | Object = "{}"


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str


class SearchItem(Body):
    type: Literal["tool_search_call"]
    call_id: str | None = None  # a hosted search has none
    arguments: Any = None


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""


class ToolsItem(Body):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None  # of the search that found them
    tools: Many[ResponseTool]


Item: TypeAlias = Annotated[
    MessageItem | ReasoningItem | CallItem | CustomCallItem | SearchItem | ResultItem | ToolsItem | Part, ByType()
]


def added_tools(items: Sequence[Item]) -> Iterator[ResponseTool]:
    return (tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)


def to_messages(items: Sequence[Item], toolbox: Toolbox) -> list[Object]:
    messages: list[Object] = []

    def turn(continues: bool) -> Object:
        """Reasoning, text and calls are items of their own here, and one message to a template."""
        if not (messages and messages[-1]["role"] == "assistant" and (continues or not messages[-1]["content"])):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def call(id: str, name: str, arguments: str | Object) -> None:
        turn(continues=True).setdefault("tool_calls", []).append(tool_call(id, name, arguments))

    def result(id: str, content: str | list[Object]) -> None:
        messages.append({"role": "tool", "tool_call_id": id, "content": content})

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                turn(continues=False)["content"] = to_content(item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": to_content(item.content)})
            case ReasoningItem(content=[_, *_]):
                turn(continues=False).setdefault("reasoning_content", []).extend(item.content)
            case CallItem():
                call(item.call_id, toolbox.name(item.namespace, item.name), item.arguments)
            case CustomCallItem():
                call(item.call_id, toolbox.name(item.namespace, item.name), custom_arguments(item.input))
            case SearchItem(call_id=str(id)):
                call(id, "tool_search", item.arguments)
            case ResultItem():
                result(item.call_id, to_content(item.output))
            case ToolsItem(call_id=str(id)):
                found = (toolbox.name(*offer.address) for offer in offers_of(item.tools))
                result(id, f"Tools found: {', '.join(found) or 'none'}")
            case Part() if item.type.endswith("_call"):  # of a hosted tool, and so within the assistant's turn
                message = turn(continues=True)
                message["content"] = to_parts(message["content"])
                message["content"] += to_parts(to_content([item]))
            case Part():
                messages.append({"role": "user", "content": to_content([item])})
    for message in messages:
        if thoughts := message.get("reasoning_content"):
            message["reasoning_content"] = "".join(part.text or "" for part in thoughts)
    return messages
