"""A loaded model. Each call becomes a `Request`, as a server's would."""

import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from canter.api.frontend import Frontend
from canter.api.options import Options
from canter.api.preprocessor import Preprocessor
from canter.api.protocol import Chat, Chunk, Completion, Effort, Message, ModelInfo, PreparedRequest, Request, Tool
from canter.api.results import Result, merge
from canter.api.running import running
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
    reasoning: bool | Effort | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]


_CHAT_ONLY = ChatOptions.__optional_keys__ - Options.__optional_keys__


class LLM(Frontend):
    """Made by `canter.load`. Safe to call from many threads: concurrent calls are batched."""

    def __init__(
        self, engine: "Engine", preprocessor: Preprocessor, info: ModelInfo, split: "Split | None" = None
    ) -> None:
        super().__init__(preprocessor, info)
        self.engine, self.split = engine, split
        weakref.finalize(self, engine.close, wait=False)  # the host would keep a model that was dropped in memory

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Result:
        """Continue text or token ids, with no chat template."""
        return self.results([self.prepare(Request(Completion(prompt), options))])[0]

    def generate_many(self, prompts: Iterable[str | Sequence[int]], **options: Unpack[Options]) -> list[Result]:
        """`generate` for each prompt, as one batch. The results are in the prompts' order."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise RequestError("prompts must be a list of prompts; generate takes a single one", "prompts")
        batch = []
        for index, prompt in enumerate(prompts):
            try:
                batch.append(self.prepare(Request(Completion(prompt), options)))
            except RequestError as error:
                if error.field not in ("prompt", None):
                    raise
                raise type(error)(f"prompts[{index}]: {error}", error.field) from None
        return self.results(batch) if batch else []

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **options: Unpack[ChatOptions]
    ) -> Result:
        """Answer a conversation through the chat template."""
        return self.results([self.prepare(_chat_request(messages, tools, options))])[0]

    def stream(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        """`chat` for messages and `generate` for anything else, in chunks. Closing or dropping it cancels the work."""
        return self.blocking_chunks(self.prepare(_request(prompt, tools, options)))

    async def astream(
        self,
        prompt: str | Sequence[int] | Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio."""
        import asyncio  # which a caller with no event loop need not wait for

        prepared = await asyncio.to_thread(self.prepare, _request(prompt, tools, options))
        async with aclosing(self.chunks(prepared)) as chunks:
            async for chunk in chunks:
                yield chunk

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """The logits after each token, as [len(ids), vocabulary]."""
        return self.engine.logits(token_ids("ids", ids))

    def warm_up(self) -> None:
        """Do now what early requests would otherwise wait for."""
        self.preprocessor.warm_up()
        self.generate([0], max_tokens=2)

    def close(self) -> None:
        """Free the model. Calls that are still running raise an error."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Running prepared requests. A generator holds `self`, which keeps the engine open.

    async def chunks(
        self, prepared: PreparedRequest, *, stream: bool = True, paced: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """See `Backend`."""
        with running(self.engine, self.preprocessor.spellings, [prepared], stream) as mailbox:
            async with aclosing(mailbox.chunks(paced)) as chunks:
                async for chunk in chunks:
                    yield chunk

    def blocking_chunks(self, *batch: PreparedRequest, stream: bool = True) -> Generator[Chunk, None, None]:
        """`chunks`, for a caller with no event loop. The samples of a batch are numbered in its order."""
        with running(self.engine, self.preprocessor.spellings, batch, stream) as mailbox:
            while mailbox.unfinished:
                yield from mailbox.receive()

    def results(self, batch: Sequence[PreparedRequest]) -> list[Result]:
        """Every sample's, in order."""
        scored = [prepared.job.logprobs is not None for prepared in batch for _ in range(prepared.n)]
        samples: list[list[Chunk]] = [[] for _ in scored]
        with closing(self.blocking_chunks(*batch, stream=False)) as chunks:
            for chunk in chunks:
                samples[chunk.index].append(chunk)
        return [Result.of(merge(sample), logprobs=logprobs) for sample, logprobs in zip(samples, scored, strict=True)]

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
