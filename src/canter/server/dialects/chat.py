"""OpenAI's chat completions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AliasChoices, Field
from starlette.responses import Response

from canter.api.protocol import Backend, Chat, Chunk, Effort, Request, ToolCallDelta
from canter.api.results import merge
from canter.errors import RequestError
from canter.server.bodies import Body, ByType, Many, Names, Object, Unsupported
from canter.server.dialects.choices import ChoicesBody, ChoicesWriter
from canter.server.dialects.conversation import (
    Content,
    ReasoningSettings,
    for_model,
    is_unfinished,
    to_content,
    tool_call,
    with_effort,
    with_media,
)
from canter.server.dialects.tools import (
    Custom,
    FunctionBody,
    FunctionTool,
    HostedTool,
    custom_arguments,
    custom_input,
    named_tool,
)
from canter.server.guesses import Attribution
from canter.server.monitoring import tokens_per_second
from canter.server.options import ScoringBody, range_of
from canter.server.routes import JsonRoute
from canter.server.service import Service


class CalledFunction(Body):
    name: str
    arguments: str | Object = "{}"


class FunctionCall(Body):
    id: str = ""
    function: CalledFunction

    def to_call(self) -> Object:
        return tool_call(self.id, self.function.name, self.function.arguments)


class CalledCustom(Body):
    name: str
    input: str = ""


class CustomCall(Body):
    id: str = ""
    custom: CalledCustom

    def to_call(self) -> Object:
        return tool_call(self.id, self.custom.name, custom_arguments(self.custom.input))


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[FunctionCall | CustomCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None  # the older form of a call, which a "function" message answers
    audio: Object | None = None
    images: Many[Any] = Field(default_factory=list)

    def to_message(self) -> Object:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise RequestError(f"a {self.role} message needs content", "messages")
        message = self.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        message["content"] = with_media(to_content(self.content or self.refusal), image=self.images, audio=self.audio)
        calls = [call.to_call() for call in self.tool_calls]
        if older := self.function_call:
            calls.append(tool_call(older.name, older.name, older.arguments))
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": self.name or ""}
        return message | {"tool_calls": calls} if calls else message


class CustomTool(Body):
    type: Literal["custom"]
    custom: Custom


ChatTool: TypeAlias = Annotated[FunctionTool | CustomTool | HostedTool, ByType()]


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Many[ChatTool]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(ScoringBody, ChoicesBody):
    messages: Many[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Annotated[int | None, range_of("max_tokens")] = None
    tools: Many[ChatTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | CustomTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: ReasoningSettings = ReasoningSettings()  # as Ollama takes it
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    show_guesses: bool = False

    names: ClassVar[Names] = {"json_schema": "response_format", "prompt": "messages"}
    unsupported: ClassVar[Unsupported] = {
        **ChoicesBody.unsupported,
        "add_special_tokens": (False,),
        "audio": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": (),
        "modalities": (["text"],),
        "moderation": (),
    }

    def to_request(self) -> Request:
        if self.top_logprobs and self.logprobs is False:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options = self.to_options(
            max_tokens=self.max_completion_tokens,
            json_schema=self.response_format.to_schema(),
        )
        messages = [message.to_message() for message in self.messages]
        continues = self.continue_final_message
        if continues is None:
            continues = is_unfinished(messages) and not self.add_generation_prompt
        if self.add_generation_prompt is continues:
            raise RequestError("add_generation_prompt must be the opposite of continue_final_message", "messages")
        tools, choice = self._tools()
        reasoning, template_kwargs = with_effort(
            self.reasoning_effort or self.reasoning.effort, self.chat_template_kwargs
        )
        chat = Chat(messages, tools, choice, self.parallel_tool_calls, reasoning, continues, template_kwargs)
        return Request(for_model(chat), options, self.n)

    def _tools(self) -> tuple[list[Object], str | Object]:
        offered, choice = _callable(self.tools), self.tool_choice
        if isinstance(choice, AllowedChoice):
            allowed = {tool.name for tool in _callable(choice.allowed_tools.tools)}
            offered, choice = [tool for tool in offered if tool.name in allowed], choice.allowed_tools.mode
        tools = [tool.to_tool() for tool in offered]
        return tools, choice if isinstance(choice, str) else named_tool(_callable([choice])[0].name)


def _callable(tools: Iterable[ChatTool]) -> list[FunctionBody | Custom]:
    return [
        tool.function if isinstance(tool, FunctionTool) else tool.custom
        for tool in tools
        if not isinstance(tool, HostedTool)
    ]


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, backend: Backend, body: ChatBody) -> None:
        super().__init__(backend, body)
        self._body = body
        self._attributions: dict[int, Attribution] = {}
        self._custom = {tool.custom.name for tool in body.tools if isinstance(tool, CustomTool)}
        self._held: dict[int, list[Chunk]] = {}  # by sample

    def start(self) -> Iterable[Object]:
        if self._body.show_guesses:
            self._attributions = {index: Attribution(self.backend.token_bytes) for index in range(self._body.n)}
        return [self.event(self._delta(Chunk(i), {"role": "assistant", "content": ""})) for i in range(self._body.n)]

    def deltas(self, chunk: Chunk) -> Iterator[Object]:
        delta = _said(chunk)
        if calls := self._ready_calls(chunk):
            delta["tool_calls"] = [{"index": call.index} | self._call(call) for call in calls]
        choice = self._delta(chunk, delta)
        if delta or choice["logprobs"]:
            yield choice
        if chunk.finish_reason:
            yield self._delta(Chunk(chunk.index), {}) | {"finish_reason": chunk.finish_reason}

    def choice(self, sample: Chunk) -> Object:
        message = {"role": "assistant", "content": None if sample.tool_calls else "", "refusal": None} | _said(sample)
        if calls := sample.tool_calls:
            message["tool_calls"] = [self._call(call) for call in calls]
        logprobs = self._logprobs(sample)
        return {"index": sample.index, "message": message, "logprobs": logprobs, "finish_reason": sample.finish_reason}

    def totals(self) -> Object:
        if not self._body.show_guesses:
            return super().totals()
        usage = self.usages[0]
        read = usage.prompt_tokens - usage.cached_tokens
        timings = {
            "tokens_per_second": tokens_per_second(usage),
            "tokens_per_step": usage.tokens_per_step,
            "prompt_tokens_per_second": read / usage.prompt_seconds if usage.prompt_seconds else 0.0,
        }
        return super().totals() | {"timings": timings}

    def _ready_calls(self, chunk: Chunk) -> Sequence[ToolCallDelta]:
        """A custom tool's input is known once all its arguments are, so with such tools calls wait for the end."""
        if not self._custom:
            return chunk.tool_calls
        held = self._held.setdefault(chunk.index, [])
        if chunk.tool_calls:
            held.append(Chunk(tool_calls=chunk.tool_calls))
        return merge(held).tool_calls if chunk.finish_reason and held else ()

    def _call(self, call: ToolCallDelta) -> Object:
        if call.name is None:
            return {"function": {"arguments": call.arguments}}
        if call.name in self._custom:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return tool_call(call.id or "", call.name, call.arguments)

    def _delta(self, chunk: Chunk, delta: Object) -> Object:
        logprobs = self._logprobs(chunk) if chunk.tokens else None
        choice = {"index": chunk.index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
        if self._attributions:
            choice["pieces"] = self._attributions[chunk.index].pieces(chunk)
        return choice

    def _logprobs(self, chunk: Chunk) -> Object | None:
        return None if self._body.logprobs is False else {"content": self.logprobs(chunk.tokens), "refusal": None}


def _said(chunk: Chunk) -> Object:
    return {name: text for name, text in (("reasoning_content", chunk.reasoning), ("content", chunk.text)) if text}


async def chat_completions(body: ChatBody, service: Service) -> Response:
    return service.answer(body, [body.to_request()], ChatWriter(service.backend, body))


ROUTES = [JsonRoute("/v1/chat/completions", ChatBody, chat_completions)]
