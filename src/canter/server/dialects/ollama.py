"""Ollama's chat and generate."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from canter.api.options import Options
from canter.api.protocol import Backend, Chat, Chunk, Completion, Effort, ModelInfo, Request, ToolCallDelta
from canter.api.results import merge
from canter.checkpoint.generation import USUAL_WINDOW
from canter.errors import RequestError
from canter.server.bodies import Body, ByType, Many, Names, Object, Unsupported
from canter.server.dialects.conversation import (
    for_model,
    is_unfinished,
    tool_call,
    with_effort,
    with_media,
)
from canter.server.dialects.tools import FunctionTool, HostedTool
from canter.server.failures import Failure
from canter.server.options import OptionsBody, ScoringBody
from canter.server.routes import BodyRoute, served, service_for
from canter.server.writers import Writer, encode, parse_arguments, timestamp


class ModelOptions(OptionsBody):
    num_predict: Annotated[int, Field(ge=-2, lt=2**63)] = -1  # below 0, to the context's end


class OllamaBody(ScoringBody):
    stream: bool = True
    options: ModelOptions = ModelOptions()
    format: Literal["", "json"] | Object = ""
    think: bool | Effort | None = None

    names: ClassVar[Names] = {"json_schema": "format"}
    unsupported: ClassVar[Unsupported] = {
        **ScoringBody.unsupported,
        "_debug_render_only": (False,),
        "context": (),
        "images": (),
        "n": (1,),
        "response_format": (),
        "template": (),
    }

    def alternatives(self) -> int | None:
        return self.options.alternatives() if self.logprobs is False else super().alternatives()

    def all_options(self) -> Options:
        own = self.options.model_dump(exclude_unset=True, exclude={"num_predict"})
        if self.options.num_predict >= 0:
            own["max_tokens"] = self.options.num_predict
        if own.keys() & {"presence_penalty", "frequency_penalty"} and "repetition_window" not in self.given():
            own.setdefault("repetition_window", USUAL_WINDOW)  # Ollama's window covers these too
        if self.format != "":
            own["json_schema"] = {"type": "object"} if self.format == "json" else self.format
        return self.to_options(**own)

    def to_chat(self, messages: Sequence[Object], tools: Sequence[FunctionTool | HostedTool] = ()) -> Chat:
        reasoning, template_kwargs = (
            (self.think, self.chat_template_kwargs)
            if isinstance(self.think, bool)
            else with_effort(self.think, self.chat_template_kwargs)
        )
        chat = Chat(
            messages,
            [tool.function.to_tool() for tool in tools if isinstance(tool, FunctionTool)],
            reasoning=reasoning,
            continue_final_message=is_unfinished(messages),
            chat_template_kwargs=template_kwargs,
        )
        return for_model(chat)


class OllamaFunction(Body):
    name: str
    arguments: str | Object = Field(default_factory=dict)


class OllamaCall(Body):
    id: str = ""
    function: OllamaFunction


def _lowered(role: Any) -> Any:
    return role.lower() if isinstance(role, str) else role


class OllamaMessage(Body):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_lowered)]
    content: str = ""
    images: Many[Any] = Field(default_factory=list)
    thinking: str = ""
    tool_calls: Many[OllamaCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatBody(OllamaBody):
    messages: Many[OllamaMessage] = Field(default_factory=list)
    tools: Many[Annotated[FunctionTool | HostedTool, ByType()]] = Field(default_factory=list)

    names: ClassVar[Names] = {**OllamaBody.names, "prompt": "messages"}
    unsupported: ClassVar[Unsupported] = {**OllamaBody.unsupported, "tool_choice": ("auto",)}

    def to_messages(self) -> list[Object]:
        """Calls need no ids here, but some templates do: results then answer the calls in order."""
        messages = []
        unanswered: deque[str] = deque()
        count = 0
        for turn in self.messages:
            message: Object = {"role": turn.role, "content": with_media(turn.content, image=turn.images)}
            if turn.thinking:
                message["reasoning_content"] = turn.thinking
            if turn.tool_calls:
                unanswered.clear()
            for call in turn.tool_calls:
                count += 1
                unanswered.append(call.id or f"call{count:05}")
                made = tool_call(unanswered[-1], call.function.name, call.function.arguments)
                message.setdefault("tool_calls", []).append(made)
            if turn.role == "tool":
                message["tool_call_id"] = turn.tool_call_id or (unanswered.popleft() if unanswered else "call00000")
                if turn.tool_name:
                    message["name"] = turn.tool_name
            messages.append(message)
        return messages


class GenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False

    def to_input(self, info: ModelInfo) -> Completion | Chat:
        if self.system and (self.raw or self.suffix):
            raise RequestError("system cannot be used with raw or suffix, which skip the template", "system")
        if self.raw or self.suffix or (info.chat_template is None and not self.system):
            return Completion(self.prompt, self.suffix or None)
        system = [{"role": "system", "content": self.system}] if self.system else []
        return self.to_chat([*system, {"role": "user", "content": self.prompt}])


class OllamaWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, backend: Backend, body: OllamaBody) -> None:
        super().__init__(backend, body)
        self._body = body
        self._scores = body.alternatives() is not None
        self._start = time.perf_counter_ns()
        self._calling: list[Chunk] = []  # Ollama sends calls whole, so they wait for the answer's end

    def add(self, chunk: Chunk) -> Iterator[Object]:
        if chunk.tool_calls:
            self._calling.append(chunk)
        calls = merge(self._calling).tool_calls if chunk.finish_reason and self._calling else ()
        if chunk.text or chunk.reasoning or calls or (chunk.tokens and self._scores):
            yield self.line(chunk, calls)
        if chunk.finish_reason:
            yield self.line(Chunk()) | self._ending(chunk)

    def fail(self, failure: Failure) -> Iterable[Object]:
        return [failure.for_ollama()]

    def whole(self, samples: Sequence[Chunk]) -> Object:
        return self.line(samples[0], samples[0].tool_calls) | self._ending(samples[0])

    def frame(self, event: Object) -> bytes:
        return encode(event) + b"\n"

    def keep_alive(self) -> bytes:
        return self.frame(self.line(Chunk()))  # clients parse every line, even a blank one

    def line(self, chunk: Chunk, deltas: Sequence[ToolCallDelta] = ()) -> Object:
        line: Object = {"model": self.model, "created_at": timestamp(time.time()), "done": False}
        if self._scores and chunk.tokens:
            line["logprobs"] = self.logprobs(chunk.tokens)
        thinking = {"thinking": chunk.reasoning} if chunk.reasoning else {}
        if isinstance(self._body, GenerateBody):
            return line | {"response": chunk.text} | thinking
        calls, text = [], chunk.text
        for call in deltas:
            if (arguments := parse_arguments(call.arguments)) is None:
                # Arguments are an object here, and a client would run a call that had lost some of them.
                text += f'{{"name": {encode(call.name).decode()}, "arguments": {call.arguments}'
            else:
                calls.append(
                    {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}
                )
        message = {"role": "assistant", "content": text} | thinking
        return line | {"message": message | {"tool_calls": calls} if calls else message}

    def _ending(self, chunk: Chunk) -> Object:
        assert chunk.usage
        return {
            "done": True,
            "done_reason": "length" if chunk.finish_reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._start,
            "load_duration": 0,
            "prompt_eval_count": chunk.usage.prompt_tokens,
            "prompt_eval_cached_count": chunk.usage.cached_tokens,
            "prompt_eval_duration": max(round(chunk.usage.prompt_seconds * 1e9), 1),  # clients divide by these
            "eval_count": chunk.usage.completion_tokens,
            "eval_duration": max(round(chunk.usage.completion_seconds * 1e9), 1),
        }


async def _load_or_unload(body: OllamaBody, request: HttpRequest, nothing: Object) -> Response:
    """That is what a request with no input asks for. `nothing` is its empty answer."""
    library = served(request).library
    model, unloads = await library.find(body.model), body.keep_alive == 0
    await (library.unload(model) if unloads else service_for(request, model.name, body.keep_alive))
    reason = "unload" if unloads else "load"
    line = {"model": model.name, "created_at": timestamp(time.time()), "done": True, "done_reason": reason}
    return JSONResponse(line | nothing)


async def chat(body: OllamaChatBody, request: HttpRequest) -> Response:
    if not body.messages:
        return await _load_or_unload(body, request, {"message": {"role": "assistant", "content": ""}})
    asked = Request(body.to_chat(body.to_messages(), body.tools), body.all_options())
    service = await service_for(request, body.model, body.keep_alive)
    return service.answer(body, [asked], OllamaWriter(service.backend, body))


async def generate(body: GenerateBody, request: HttpRequest) -> Response:
    if not (body.prompt or body.suffix):
        return await _load_or_unload(body, request, {"response": ""})
    service = await service_for(request, body.model, body.keep_alive)
    asked = Request(body.to_input(service.backend.info), body.all_options())
    return service.answer(body, [asked], OllamaWriter(service.backend, body))


ROUTES = [BodyRoute("/api/chat", OllamaChatBody, chat), BodyRoute("/api/generate", GenerateBody, generate)]
