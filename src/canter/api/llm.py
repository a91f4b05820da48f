"""A loaded model. Each call becomes a `Request`, as a server's would."""

import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from canter.api.frontend import Frontend
from canter.api.options import Options
from canter.api.preprocessor import Preprocessor
from canter.api.protocol import (
    Chat,
    Chunk,
    Completion,
    Effort,
    EmbedRequest,
    Message,
    ModelInfo,
    PreparedRequest,
    Request,
    RerankRequest,
    Tool,
)
from canter.api.results import Result, merge
from canter.api.running import running
from canter.api.values import token_ids
from canter.decoding.job import Load
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.encoding import PreparedTexts
    from canter.decoding.limits import Limits
    from canter.engine import Engine
    from canter.engine.encoder import Encoder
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
        self, model: "Engine | Encoder", preprocessor: Preprocessor, info: ModelInfo, split: "Split | None" = None
    ) -> None:
        super().__init__(preprocessor, info)
        self.split, self._model = split, model
        weakref.finalize(self, model.close, wait=False)  # the host would keep a model that was dropped in memory

    @property
    def limits(self) -> "Limits":
        return self._model.limits

    @property
    def engine(self) -> "Engine":
        self.info.require("generate")
        return cast("Engine", self._model)

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Result:
        """Continue text or token ids, with no chat template."""
        return self.results([self.prepare(Request(Completion(prompt), options))])[0]

    def generate_many(self, prompts: Iterable[str | Sequence[int]], **options: Unpack[Options]) -> list[Result]:
        """`generate` for each prompt, as one batch. The results are in the prompts' order."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise RequestError("prompts must be a list of prompts; generate takes a single one", "prompts")
        return self._many("prompts", "prompt", (Request(Completion(prompt), options) for prompt in prompts))

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **options: Unpack[ChatOptions]
    ) -> Result:
        """Answer a conversation through the chat template."""
        return self.results([self.prepare(_chat_request(messages, tools, options))])[0]

    def chat_many(
        self,
        conversations: Iterable[Sequence[Message]],
        tools: Sequence[Tool] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """`chat` for each conversation, as one batch. The results are in the conversations' order."""
        if isinstance(conversations, str | Mapping) or not isinstance(conversations, Iterable):
            raise RequestError("conversations must be a list of lists of messages", "conversations")
        return self._many("conversations", "messages", (_chat_request(each, tools, options) for each in conversations))

    def _many(self, name: str, field: str, requests: Iterable[Request]) -> list[Result]:
        """The requests differ only in one `field`, so a mistake there is reported with its index in the list `name`."""
        batch = []
        for index, request in enumerate(requests):
            try:
                batch.append(self.prepare(request))
            except RequestError as error:
                if not (error.field or field).startswith(field):
                    raise
                raise type(error)(f"{name}[{index}]: {error}", error.field) from None
        return self.results(batch) if batch else []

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

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        dimensions: int | None = None,
        prompt: str | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """A vector for each text, as [len(texts), width], pooled and normalized as the model's own files say.

        `dimensions` keeps the first so many, and gives them a length of 1. `prompt` names one of the model's stored
        prefixes. A text that is too long is refused, unless `truncate` asks for it to be cut.
        """
        return self.blocking_encode(self.prepare_texts(EmbedRequest(texts, dimensions, prompt, truncate)))

    def rerank(self, query: str, documents: Iterable[str], truncate: bool = False) -> NDArray[np.float32]:
        """The model's raw score for each document, in their order. The higher it is, the better the match."""
        return self.blocking_encode(self.prepare_texts(RerankRequest(query, documents, truncate)))[:, 0]

    def logits(self, ids: Sequence[int], *, adapter: str | None = None) -> NDArray[np.float32]:
        """The logits after each token, as [len(ids), vocabulary]."""
        return self.engine.logits(
            token_ids("ids", ids), self.preprocessor.usual_adapter if adapter is None else adapter
        )

    def warm_up(self) -> None:
        """Do now what early requests would otherwise wait for."""
        if self.info.task == "generate":
            self.preprocessor.warm_up()
            self.generate([0], max_tokens=2)
            return
        self.tokenizer.prepare()
        request = EmbedRequest([[0]], truncate=True) if self.info.task == "embed" else RerankRequest("", [""], True)
        with suppress(RequestError):  # a context too short for it is left for the requests that it concerns
            self.blocking_encode(self.prepare_texts(request))

    def close(self) -> None:
        """Free the model. Calls that are still running raise an error."""
        self._model.close()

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

    async def encode(self, prepared: "PreparedTexts") -> NDArray[np.float32]:
        """See `Backend`."""
        import asyncio

        return await asyncio.wrap_future(cast("Encoder", self._model).submit(prepared.texts, prepared.finish))

    def blocking_encode(self, prepared: "PreparedTexts") -> NDArray[np.float32]:
        """`encode`, for a caller with no event loop."""
        result = cast("Encoder", self._model).submit(prepared.texts, prepared.finish)
        try:
            return result.result()
        finally:
            result.cancel()

    def load(self) -> Load:
        return self._model.load()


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
