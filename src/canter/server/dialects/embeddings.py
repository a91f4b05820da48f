"""Vectors as OpenAI and Ollama give them, and scores as Jina and llama.cpp do."""

import asyncio
import base64
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from canter.api.encoding import PreparedTexts
from canter.api.protocol import EmbedRequest, RerankRequest
from canter.server.bodies import Body, Ids, Many, Object, Positive, Unsupported
from canter.server.budget import Claim
from canter.server.encoding import Deferred
from canter.server.exchange import end_when_client_leaves
from canter.server.failures import Failure
from canter.server.options import ModelBody
from canter.server.routes import JsonRoute
from canter.server.service import Service
from canter.server.writers import model_name

Write: TypeAlias = Callable[[NDArray[np.float32], int], Object]  # a reply, from the rows and the count of tokens

_TURN_TEXTS, _TURN_CHARACTERS = 64, 1 << 16  # tokenized in one turn, after which other requests have theirs
_TEXT_BYTES = 300  # held for each text, besides its tokens and its row


class TextsBody(ModelBody):
    truncate: bool | None = None  # unset, the server's flag decides

    unsupported: ClassVar[Unsupported] = {
        "embd_normalize": (2,),
        "instruction": (),
        "max_tokens_per_doc": (),
        "truncate_prompt_tokens": (),
    }

    def cuts(self, service: Service) -> bool:
        return service.settings.truncate if self.truncate is None else self.truncate


class EmbeddingsBody(TextsBody):
    input: str | Many[str] | Ids | Many[Ids]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    prompt: str | None = None


class OllamaEmbedBody(TextsBody):
    input: str | Many[str] = ""
    dimensions: Positive | None = None
    prompt: str | None = None


class OllamaEmbeddingsBody(TextsBody):
    prompt: str = ""


class RankedDocument(Body):
    text: str


class RerankBody(TextsBody):
    query: str
    documents: Many[str | RankedDocument]
    top_n: Positive | None = None
    return_documents: bool = False


async def embeddings(body: EmbeddingsBody, service: Service) -> Response:
    if not body.input:
        raise Failure(400, "input is empty", "input")
    texts: Any = [body.input] if isinstance(body.input, str) or isinstance(body.input[0], int) else body.input
    spell = _base64 if body.encoding_format == "base64" else _floats

    def write(rows: NDArray[np.float32], tokens: int) -> Object:
        data = ({"object": "embedding", "index": i, "embedding": Deferred(spell, row)} for i, row in enumerate(rows))
        return {"object": "list", "data": data, "model": model_name(service.backend.info), "usage": _usage(tokens)}

    request = EmbedRequest(texts, body.dimensions, body.prompt, body.cuts(service), label="input[{}]")
    return _TextsReply(request, texts, service, write)


async def ollama_embed(body: OllamaEmbedBody, service: Service) -> Response:
    """Ollama promises vectors of length 1 here. With no input it only loads the model."""
    if not body.input:
        return JSONResponse({"model": model_name(service.backend.info), "embeddings": []})
    texts, start = [body.input] if isinstance(body.input, str) else body.input, time.perf_counter_ns()

    def write(rows: NDArray[np.float32], tokens: int) -> Object:
        return {
            "model": model_name(service.backend.info),
            "embeddings": (Deferred(np.ndarray.tolist, row) for row in rows),
            "total_duration": time.perf_counter_ns() - start,
            "load_duration": 0,
            "prompt_eval_count": tokens,
        }

    request = EmbedRequest(texts, body.dimensions, body.prompt, body.cuts(service), normalize=True, label="input[{}]")
    return _TextsReply(request, texts, service, write)


async def ollama_embeddings(body: OllamaEmbeddingsBody, service: Service) -> Response:
    if not body.prompt:
        return JSONResponse({"embedding": []})
    request = EmbedRequest([body.prompt], truncate=body.cuts(service), label="prompt[{}]")
    return _TextsReply(request, [body.prompt], service, lambda rows, _: {"embedding": rows[0].tolist()})


async def rerank(body: RerankBody, service: Service) -> Response:
    documents = [each if isinstance(each, str) else each.text for each in body.documents]

    def write(rows: NDArray[np.float32], tokens: int) -> Object:
        def result(index: int) -> Object:
            document = {"document": {"text": documents[index]}} if body.return_documents else {}
            return {"index": index, "relevance_score": float(rows[index, 0]), **document}

        best = map(result, np.argsort(-rows[:, 0], kind="stable")[: body.top_n].tolist())
        return {"model": model_name(service.backend.info), "object": "list", "usage": _usage(tokens), "results": best}

    return _TextsReply(RerankRequest(body.query, documents, body.cuts(service)), documents, service, write)


class _TextsReply(Response):
    """It takes one place in the queue. Its tokens and rows count against the budget before the model makes any."""

    def __init__(
        self, request: EmbedRequest | RerankRequest, texts: Sequence[Any], service: Service, write: Write
    ) -> None:
        super().__init__()
        self._request, self._texts, self._service, self._write = request, texts, service, write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, claim = self._service, scope["canter.claim"]
        service.queue.admit(1)
        watcher = asyncio.create_task(end_when_client_leaves(receive, claim))
        try:
            prepared = await self._prepare(claim)
            claim.begun = True
            rows = await service.backend.encode(prepared)
        finally:
            watcher.cancel()
            service.queue.finish(1)
        scope["canter.log"]["summary"] = f" texts={len(rows)} prompt={(tokens := prepared.tokens)}"
        await service.long_reply(self._write(rows, tokens), 0)(scope, receive, send)

    async def _prepare(self, claim: Claim) -> PreparedTexts:
        request, texts = self._request, []
        for first, some in _turns(self._texts):
            if isinstance(request, EmbedRequest):
                request = replace(request, texts=some, first=first)
            else:
                request = replace(request, documents=some, first=first)
            part = await self._service.tokenizing.run(self._service.backend.prepare_texts, request)
            texts += part.texts
            claim.hold(4 * part.tokens + len(some) * (_TEXT_BYTES + 4 * part.dimensions))
        return replace(part, texts=texts)


def _turns(texts: Sequence[Any]) -> Iterator[tuple[int, Sequence[Any]]]:
    """Runs of texts, each with the index of its first. There is always one."""
    first = characters = 0
    for index, text in enumerate(texts):
        if index - first == _TURN_TEXTS or characters >= _TURN_CHARACTERS:
            yield first, texts[first:index]
            first, characters = index, 0
        characters += len(text)
    yield first, texts[first:]


def _floats(row: NDArray[np.float32]) -> object:
    return row.tolist()


def _base64(row: NDArray[np.float32]) -> object:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


def _usage(tokens: int) -> Object:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


ROUTES = [
    JsonRoute("/v1/embeddings", EmbeddingsBody, embeddings),
    JsonRoute("/api/embed", OllamaEmbedBody, ollama_embed),
    JsonRoute("/api/embeddings", OllamaEmbeddingsBody, ollama_embeddings),
    JsonRoute("/v1/rerank", RerankBody, rerank),
    JsonRoute("/rerank", RerankBody, rerank),
]
