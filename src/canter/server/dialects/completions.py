"""OpenAI's completions, with the echoed logprobs that evaluation harnesses score by."""

import codecs
from collections.abc import Iterator, Sequence
from typing import cast

from starlette.responses import Response

from canter.api.protocol import Backend, Chunk, Completion, Request
from canter.decoding.job import Token
from canter.errors import RequestError
from canter.server.bodies import Ids, Many, Object
from canter.server.dialects.choices import ChoicesBody, ChoicesWriter
from canter.server.encoding import Deferred
from canter.server.logprobs import finite
from canter.server.routes import JsonRoute
from canter.server.service import Service
from canter.server.settings import Settings

_MAX_TOKENS = 16  # OpenAI's default


class CompletionBody(ChoicesBody):
    prompt: str | Many[str] | Ids | Many[Ids]
    suffix: str | None = None
    echo: bool = False

    def prompts(self) -> Sequence[str | Sequence[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(Sequence[str | Sequence[int]], [self.prompt] if single else self.prompt)

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.echo and self.suffix:
            raise RequestError("echo cannot be used with suffix", "echo")
        if len(prompts := self.prompts()) > settings.max_samples:
            raise RequestError(f"{len(prompts)} prompts are over the limit of {settings.max_samples}", "prompt")
        unset = "max_tokens" not in self.given() and settings.defaults.get("max_tokens") is None
        options = self.to_options(
            max_tokens=_MAX_TOKENS if unset else None,
            json_schema=self.response_format.to_schema(),
        )
        score = self.echo and self.alternatives() is not None
        return [Request(Completion(prompt, self.suffix or None, score), options, self.n) for prompt in prompts]


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, backend: Backend, body: CompletionBody) -> None:
        super().__init__(backend, body)
        self._body = body
        self._scores = body.alternatives() is not None
        self._positions: dict[int, _Position] = {}  # of the samples that have begun

    def deltas(self, chunk: Chunk) -> Iterator[Object]:
        choice = self.choice(chunk)
        if choice["text"] or choice["logprobs"] or chunk.finish_reason:
            yield choice

    def choice(self, sample: Chunk) -> Object:
        body, text = self._body, sample.text
        prompt_offsets: list[int] = []
        if sample.index not in self._positions and (body.echo or self._scores):
            prompt = self._prompt_text(sample.index)
            position = self._positions[sample.index] = _Position(self.backend)
            prompt_offsets = position.pass_prompt(sample.prompt_tokens, len(prompt))
            if body.echo:
                text = prompt + text
        logprobs = self._logprobs(sample, prompt_offsets) if self._scores else None
        return {"index": sample.index, "text": text, "logprobs": logprobs, "finish_reason": sample.finish_reason}

    def _prompt_text(self, index: int) -> str:
        prompt = self._body.prompts()[index // self._body.n]
        return prompt if isinstance(prompt, str) else self.backend.detokenize(prompt)

    def _logprobs(self, sample: Chunk, prompt_offsets: list[int]) -> Object:
        tokens, top = [*sample.prompt_tokens, *sample.tokens], self._top
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [Deferred(top, token) for token in tokens],
            "text_offset": prompt_offsets + self._positions[sample.index].advance(sample.tokens),
        }

    def _name(self, token: int) -> str:
        spelling = self.backend.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # these are keys, so parts of characters must stay distinct
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _top(self, token: Token) -> Object | None:
        if token.logprob is None:
            return None
        top: Object = {}
        for id, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self._name(id), finite(logprob))
        return top


class _Position:
    """How many characters a sample's tokens have spelled."""

    def __init__(self, backend: Backend) -> None:
        self.characters = 0
        self._backend = backend
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_prompt(self, tokens: Sequence[Token], length: int) -> list[int]:
        """Where each starts. They may spell more than the prompt did, such as a BOS, so count back from its end."""
        starts = self.advance(tokens)
        excess = self.characters - length
        self.characters = length
        return [max(start - excess, 0) for start in starts]

    def advance(self, tokens: Sequence[Token]) -> list[int]:
        """Where each token starts."""
        starts = []
        for token in tokens:
            starts.append(self.characters)
            self.characters += len(self._decoder.decode(self._backend.token_bytes(token.id)))
        return starts


async def completions(body: CompletionBody, service: Service) -> Response:
    return service.answer(body, body.to_requests(service.settings), CompletionWriter(service.backend, body))


ROUTES = [JsonRoute("/v1/completions", CompletionBody, completions)]
