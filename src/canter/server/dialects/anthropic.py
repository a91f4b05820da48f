"""Anthropic's Messages."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator
from starlette.responses import JSONResponse, Response

from canter.api.protocol import Backend, Chat, Effort, Request
from canter.errors import RequestError
from canter.server.bodies import Body, ByType, Many, Names, Object, Unset, Unsupported
from canter.server.dialects.choices import ResponseFormat
from canter.server.dialects.conversation import (
    Content,
    Part,
    for_model,
    is_unfinished,
    text_part,
    to_content,
    tool_call,
    with_effort,
)
from canter.server.dialects.tools import FunctionBody, HostedTool, named_tool
from canter.server.failures import Failure
from canter.server.options import GenerationBody, range_of
from canter.server.routes import JsonRoute
from canter.server.service import Service
from canter.server.writers import BlockWriter, ContentBlock, encode, new_id, parse_unfinished


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class UseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: str | Object = "{}"


class ResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""
    is_error: bool = False

    def to_message(self) -> Object:
        content = to_content(self.content)
        if self.is_error:  # templates have no such flag
            if isinstance(content, str):
                content = f"Error: {content}"
            elif "text" in content[0]:
                content[0]["text"] = f"Error: {content[0]['text']}"
            else:
                content.insert(0, text_part("Error: "))
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Object
    input_examples: Many[Object] = Field(default_factory=list)
    strict: bool | None = None

    def to_tool(self) -> Object:
        description = self.description
        if self.input_examples:
            description = f"{description or ''}\nExamples of input: {encode(self.input_examples).decode()}".lstrip()
        return FunctionBody(
            name=self.name, description=description, parameters=self.input_schema, strict=self.strict
        ).to_tool()


AnyTool: TypeAlias = Annotated[ClientTool | HostedTool, ByType()]


class ChangedTool(Body):
    name: str = ""
    definition: AnyTool | None = None


class ToolChange(Body):
    """Offers or withdraws a tool from here on."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


InputBlock: TypeAlias = Annotated[UseBlock | ResultBlock | ThinkingBlock | ToolChange | Part, ByType()]


class OutputConfig(Body):
    effort: Effort | None = None
    format: ResponseFormat = ResponseFormat(type="text")


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[InputBlock] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:  # a system turn may only set the effort
            raise ValueError("content is required")
        return self

    def to_messages(self) -> list[Object]:
        """Tool results are blocks of a user's turn here, and messages of their own to a template."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results: list[Object] = []
        parts = [block for block in self.content if isinstance(block, Part)]
        message: Object = {"role": self.role, "content": to_content(parts)}
        if thoughts := [block.thinking for block in self.content if isinstance(block, ThinkingBlock)]:
            message["reasoning_content"] = "".join(thoughts)
        for block in self.content:
            match block:
                case UseBlock():
                    message.setdefault("tool_calls", []).append(tool_call(block.id, block.name, block.input))
                case ResultBlock():
                    results.append(block.to_message())
        return results if results and not parts else [*results, message]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int | None, range_of("reasoning_budget")] = None


_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class CountBody(GenerationBody):
    messages: Many[Turn] = Field(min_length=1)
    system: Content = ""
    stop_sequences: Many[str] | None = None
    tools: Many[AnyTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the beta's name for `output_config.format`

    names: ClassVar[Names] = {"json_schema": "output_config.format", "prompt": "messages", "stop": "stop_sequences"}
    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        "compaction": (),
        "n": (1,),
        "response_format": (),
        "thread": (),
    }

    def to_request(self) -> Request:
        messages = self._messages()
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise RequestError("a tool_choice of type tool needs a name", "tool_choice")
        reasoning, template_kwargs = self.thinking.type != "disabled", self.chat_template_kwargs
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        efforts = [config.effort for config in configs if config.effort]
        if reasoning and efforts:
            _, template_kwargs = with_effort(efforts[-1], template_kwargs)
        chat = Chat(
            messages=messages,
            tools=self._tools(),
            tool_choice=named_tool(choice.name) if choice.type == "tool" else _CHOICES[choice.type],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning=reasoning,
            continue_final_message=is_unfinished(messages),
            chat_template_kwargs=template_kwargs,
        )
        schema = (self.output_format or self.output_config.format).to_schema()
        budget = self.thinking.budget_tokens
        options = self.to_options(stop=self.stop_sequences, json_schema=schema, reasoning_budget=budget)
        return Request(for_model(chat), options)

    def _messages(self) -> list[Object]:
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        shown = [turn for index, turn in enumerate(self.messages) if turn.clear_at == "never" or index >= last_user]
        messages: list[Object] = [{"role": "system", "content": to_content(self.system)}]
        messages += [message for turn in shown for message in turn.to_messages()]
        return [message for message in messages if message["content"] or message["role"] != "system"]

    def _tools(self) -> list[Object]:
        """Deferred tools are offered too, since the search that would find them may be a hosted one."""
        defined: dict[str, ClientTool] = {}
        offered: dict[str, bool] = {}
        blocks = (block for turn in self.messages if not isinstance(turn.content, str) for block in turn.content)
        for change in (block for block in blocks if isinstance(block, ToolChange)):
            name = change.tool.name
            if isinstance(tool := change.tool.definition, ClientTool):
                name, defined[tool.name] = tool.name, tool
            offered[name] = change.type == "tool_addition"
        declared = [tool for tool in self.tools if isinstance(tool, ClientTool) and tool.name not in defined]
        return [tool.to_tool() for tool in (*declared, *defined.values()) if offered.get(tool.name, True)]


def _unless_unset(count: Any) -> Any:
    return None if count == -1 else count


class MessageBody(CountBody):
    max_tokens: Annotated[int | None, BeforeValidator(_unless_unset), range_of("max_tokens")]  # 0 only caches

    unset: ClassVar[Unset] = {**CountBody.unset, "max_tokens": ()}  # it is required here


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, backend: Backend, body: MessageBody) -> None:
        super().__init__(backend, body)
        self._max_tokens = body.max_tokens
        self._id = new_id("msg_")

    def start(self) -> Iterable[Object]:
        return [{"type": "message_start", "message": self.reply()}]

    def opened(self, block: ContentBlock) -> Iterator[Object]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def extended(self, block: ContentBlock, piece: str) -> Iterator[Object]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}

    def closed(self, block: ContentBlock) -> Iterator[Object]:
        yield {"type": "content_block_stop", "index": block.index}

    def finish(self) -> Iterable[Object]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def fail(self, failure: Failure) -> Iterable[Object]:
        return [failure.for_anthropic()]

    def keep_alive(self) -> bytes:
        return self.frame({"type": "ping"})

    def reply(self) -> Object:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [_content(block) for block in self.blocks], "usage": self._usage()} | self._ending()

    def _ending(self) -> Object:
        last = self.last
        reason: str | None = None
        if last.finish_reason == "length" and last.usage:
            filled = self._max_tokens is None or last.usage.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if filled else "max_tokens"
        elif last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason:
            reason = "end_turn" if last.stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": last.stop if reason == "stop_sequence" else None}

    def _usage(self) -> Object:
        usage = self.last.usage
        cached = usage.cached_tokens if usage else 0
        return {
            "input_tokens": len(self.prompts[0]) - cached,  # Anthropic's counts add up to the prompt
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens if usage else 0,
        }


def _content(block: ContentBlock) -> Object:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": parse_unfinished(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


async def messages(body: MessageBody, service: Service) -> Response:
    return service.answer(body, [body.to_request()], MessageWriter(service.backend, body))


async def count_tokens(body: CountBody, service: Service) -> Response:
    count = await service.tokenizing.run(service.backend.count, service.settings.with_system(body.to_request().input))
    return JSONResponse({"input_tokens": count})


ROUTES = [
    JsonRoute("/v1/messages", MessageBody, messages),
    JsonRoute("/v1/messages/count_tokens", CountBody, count_tokens),
]
