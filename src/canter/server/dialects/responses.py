"""OpenAI's Responses, without stored state."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from canter.api.protocol import Backend, Chat, Chunk, Request
from canter.errors import RequestError
from canter.server.bodies import Body, Many, Names, Object, Unsupported
from canter.server.dialects.choices import ResponseFormat
from canter.server.dialects.conversation import ReasoningSettings, for_model, with_effort
from canter.server.dialects.responses_items import Item, MessageItem, added_tools, to_messages
from canter.server.dialects.responses_tools import ResponseTool, Toolbox, ToolChoice
from canter.server.dialects.tools import HostedTool, custom_input
from canter.server.failures import Failure
from canter.server.options import ScoringBody, range_of
from canter.server.routes import JsonRoute
from canter.server.service import Service
from canter.server.writers import BlockWriter, ContentBlock, new_id, parse_unfinished


class TextFormat(ResponseFormat):
    name: str = "response"


class TextSettings(Body):
    format: TextFormat = TextFormat(type="text")


class ResponseBody(ScoringBody):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int | None, range_of("max_tokens")] = None
    tools: Many[ResponseTool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Many[str] = Field(default_factory=list)
    metadata: Object = Field(default_factory=dict)

    names: ClassVar[Names] = {"json_schema": "text.format", "messages": "input", "prompt": "input"}
    unsupported: ClassVar[Unsupported] = {
        **ScoringBody.unsupported,
        "background": (False,),
        "conversation": (),
        "moderation": (),
        "n": (1,),
        "previous_response_id": (),
        "prompt": (),
        "response_format": (),
    }

    def alternatives(self) -> int | None:
        asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if asked else super().alternatives()

    @property
    def items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, added_tools(self.items))

    def to_request(self) -> Request:
        if self.items[-1].type == "compaction_trigger":
            raise RequestError("input ends with a compaction_trigger, which is not supported", "input")
        messages: list[Object] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += to_messages(self.items, self.toolbox)
        tools, choice = self.toolbox.choose(self.tool_choice)
        reasoning, template_kwargs = with_effort(self.reasoning.effort, self.chat_template_kwargs)
        chat = Chat(messages, tools, choice, self.parallel_tool_calls, reasoning, chat_template_kwargs=template_kwargs)
        schema = self.text.format.to_schema()
        options = self.to_options(max_tokens=self.max_output_tokens, json_schema=schema)
        return Request(for_model(chat, "input"), options)


_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(self, backend: Backend, body: ResponseBody) -> None:
        super().__init__(backend, body)
        self._body = body
        self._id = new_id("")
        self._numbers = itertools.count()
        self._scores = body.alternatives() is not None
        self._unsent: list[Object] = []  # logprobs that wait for text to go with
        self._logprobs: dict[int, list[Object]] = {}  # by block

    def start(self) -> Iterable[Object]:
        return [self._event(name, response=self.reply()) for name in ("created", "in_progress")]

    def add(self, chunk: Chunk) -> Iterator[Object]:
        if self._scores:
            self._unsent += self.logprobs(chunk.tokens)
        return super().add(chunk)

    def opened(self, block: ContentBlock) -> Iterator[Object]:
        empty: Object = {} if block.call else {"content": []}
        item = self._item(block) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def extended(self, block: ContentBlock, piece: str) -> Iterator[Object]:
        if block.call and self._tool_type(block) != "function":
            return  # its input is known once all its arguments are
        fields = self._place(block)
        if block.kind == "text":
            fields["logprobs"] = self._give_logprobs(block)
        yield self._event(f"{_EVENTS[block.kind]}.delta", **fields, delta=piece)

    def closed(self, block: ContentBlock) -> Iterator[Object]:
        done, place = f"{_EVENTS[block.kind]}.done", self._place(block)
        if block.call:
            match self._call(block):
                case {"type": "function_call", "name": name}:
                    yield self._event(done, **place, name=name, arguments=block.text)
                case {"type": "custom_tool_call", "input": text}:
                    yield self._event("custom_tool_call_input.delta", **place, delta=text)
                    yield self._event("custom_tool_call_input.done", **place, input=text)
        else:
            if block.kind == "text":
                self._give_logprobs(block)
            part = self._part(block)
            yield self._event(done, **place, **{name: part[name] for name in ("text", "logprobs") if name in part})
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def finish(self) -> Iterable[Object]:
        reply = self.reply()
        return [self._event(reply["status"], response=reply)]

    def fail(self, failure: Failure) -> Iterable[Object]:
        code = (failure.code or "invalid_prompt") if failure.status_code == 400 else "server_error"
        reply = self.reply() | {"status": "failed", "error": {"code": code, "message": failure.detail}}
        return [self._event("failed", response=reply)]

    def keep_alive(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self.frame(self._event("in_progress", response=self.reply() | {"output": []}))

    def reply(self) -> Object:
        body, ending = self._body, self.last.finish_reason
        choice, text_format = body.tool_choice, body.text.format
        reply = body.model_dump(
            include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        ) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": {None: "in_progress", "length": "incomplete"}.get(ending, "completed"),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if ending == "length" else None,
            "output": [self._item(block) for block in self.blocks],
            "tools": [_echo(tool) for tool in body.tools if not isinstance(tool, HostedTool)],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "text": {"format": text_format.model_dump(by_alias=True, exclude_none=True, exclude_unset=True)},
            "reasoning": {"effort": body.reasoning.effort},
            "store": False,
        }
        if usage := self.last.usage:
            reply["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
        return reply

    def _give_logprobs(self, block: ContentBlock) -> list[Object]:
        logprobs, self._unsent = self._unsent, []
        self._logprobs.setdefault(block.index, []).extend(logprobs)
        return logprobs

    def _reasoning_tokens(self) -> int:
        """The backend does not say where reasoning ended, so its text is counted afresh."""
        return sum(len(self.backend.tokenize(block.text)) for block in self.blocks if block.kind == "reasoning")

    def _event(self, event: str, /, **fields: Any) -> Object:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _place(self, block: ContentBlock) -> Object:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _part(self, block: ContentBlock) -> Object:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _tool_type(self, block: ContentBlock) -> str:
        offer = block.call and self._body.toolbox.offers.get(block.call.name or "")
        return offer.tool.type if offer else "function"

    def _call(self, block: ContentBlock) -> Object:
        """A call as the client offered its tool."""
        assert block.call and block.call.name
        offer = self._body.toolbox.offers.get(block.call.name)
        namespace, name = offer.address if offer else (None, block.call.name)
        call = {"call_id": block.call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        match self._tool_type(block):
            case "custom":
                return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
            case "tool_search":
                return call | {
                    "type": "tool_search_call",
                    "execution": "client",
                    "arguments": parse_unfinished(block.text),
                }
        return call | {"type": "function_call", "arguments": block.text}

    def _item(self, block: ContentBlock) -> Object:
        cut_off = block is self.blocks[-1] and self.last.finish_reason == "length"
        item: Object = {"id": self._item_id(block), "status": "incomplete" if cut_off else "completed"}
        if block.call:
            return item | self._call(block)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}


def _echo(tool: ResponseTool) -> Object:
    """As it was sent, but that a function in a reply must have these two fields."""
    required = {"parameters": None, "strict": None} if tool.type == "function" else {}
    return required | tool.model_dump(exclude_unset=True)


async def responses(body: ResponseBody, service: Service) -> Response:
    return service.answer(body, [body.to_request()], ResponseWriter(service.backend, body))


ROUTES = [JsonRoute("/v1/responses", ResponseBody, responses)]
