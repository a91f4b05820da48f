"""A loaded model. Each call becomes a `Request`, as a server's would."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from canter.api.front import Front
from canter.api.options import Options
from canter.api.planner import Planner
from canter.api.protocol import Chat, Chunk, Completion, Message, ModelInfo, Request, Tool
from canter.api.results import Result
from canter.api.running import Order, Plan, results
from canter.api.values import token_ids
from canter.decoding.job import Load
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.engine import Engine
    from canter.parallel.leader import Split


class ChatOptions(Options, total=False):
    """The options, and the rest of `Chat`."""

    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning: bool | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]


_CHAT_ONLY = ChatOptions.__optional_keys__ - Options.__optional_keys__


class LLM(Front):
    """Made by `canter.load`. Safe to call from many threads: concurrent calls are batched."""

    def __init__(self, engine: "Engine", planner: Planner, info: ModelInfo, split: "Split | None" = None) -> None:
        super().__init__(planner, info)
        self.engine, self.split = engine, split
        weakref.finalize(self, engine.close, wait=False)  # the host would keep a model that was dropped in memory

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Result:
        """Continue text or token ids, with no chat template."""
        return results([self.prepare(Request(Completion(prompt), options))])[0]

    def generate_many(self, prompts: Iterable[str | Sequence[int]], **options: Unpack[Options]) -> list[Result]:
        """`generate` for each prompt, as one batch. The results are in the prompts' order."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise RequestError("prompts must be a list of prompts; generate takes a single one", "prompts")
        plans = []
        for index, prompt in enumerate(prompts):
            try:
                plans.append(self.prepare(Request(Completion(prompt), options)))
            except RequestError as error:
                if error.field not in ("prompt", None):
                    raise
                raise type(error)(f"prompts[{index}]: {error}", error.field) from None
        return results(plans)

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **options: Unpack[ChatOptions]
    ) -> Result:
        """Answer a conversation through the chat template."""
        return results([self.prepare(_chat_request(messages, tools, options))])[0]

    def stream(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        """`chat` for messages and `generate` for anything else, in chunks. Closing or dropping it cancels the work."""
        return self.prepare(_request(prompt, tools, options)).blocking_chunks()

    async def astream(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        plan = await asyncio.to_thread(self.prepare, _request(prompt, tools, options))
        async with aclosing(plan.chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, as [len(ids), vocabulary]."""
        return self.engine.logits(token_ids("ids", ids))

    def warm_up(self) -> None:
        """Do now what early requests would otherwise wait for."""
        self.planner.warm_up()
        self.generate([0], max_tokens=2)

    def close(self) -> None:
        """Free the model. Calls that are still running raise an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest of the protocol's `Backend`

    def prepare(self, request: Request) -> Plan:
        return self.plan(self.planner.order(request))

    def plan(self, order: Order) -> Plan:
        pieces, constraint = self.planner.pieces(order), self.planner.constraint(order)
        return Plan(order=order, engine=self.engine, owner=self, pieces=pieces, constraint=constraint)

    def load(self) -> Load:
        return self.engine.load()


def _chat_request(messages: Sequence[Message], tools: Sequence[Tool] | None, keywords: Mapping[str, Any]) -> Request:
    chat = {name: value for name, value in keywords.items() if name in _CHAT_ONLY and value is not None}
    options = {name: value for name, value in keywords.items() if name not in _CHAT_ONLY}
    return Request(Chat(messages, tools or (), **chat), cast(Options, options))


def _request(prompt: Any, tools: Sequence[Tool] | None, keywords: Mapping[str, Any]) -> Request:
    if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        return _chat_request(prompt, tools, keywords)
    if tools:
        raise RequestError("tools need a list of messages, not a plain prompt", "tools")
    return Request(Completion(prompt), cast(Options, keywords))
