"""What OpenAI's chat completions and completions share: numbered choices, usage, and the response format."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from pydantic import Field

from canter.api.protocol import Backend, Chunk
from canter.decoding.job import Usage
from canter.errors import RequestError
from canter.server.bodies import Body, Object, Positive
from canter.server.failures import Failure
from canter.server.options import GenerationBody
from canter.server.writers import Writer, new_id


class NamedSchema(Body):
    schema_: Object = Field(default_factory=dict, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Object | None = Field(default=None, alias="schema")  # where Responses, Anthropic and llama.cpp put it

    def to_schema(self) -> Object | None:
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema.schema_
        if self.schema_ is not None:
            return self.schema_
        if self.type == "json_schema":
            raise RequestError("a format of type json_schema needs a schema", "response_format")
        return {"type": "object"}


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: Positive = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()


class ChoicesWriter(Writer):
    end = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, backend: Backend, body: ChoicesBody) -> None:
        super().__init__(backend, body)
        self.usages: dict[int, Usage] = {}
        self._n = body.n
        self._include_usage = body.stream_options.include_usage
        self._head = {"id": new_id(self.id_prefix), "created": self.created, "model": self.model}

    @abstractmethod
    def choice(self, sample: Chunk) -> Object: ...

    @abstractmethod
    def deltas(self, chunk: Chunk) -> Iterable[Object]:
        """The choices to stream for a chunk, an event each."""

    def event(self, *choices: Object) -> Object:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def add(self, chunk: Chunk) -> Iterator[Object]:
        if chunk.usage:
            self.usages[chunk.index] = chunk.usage
        return map(self.event, self.deltas(chunk))

    def finish(self) -> Iterable[Object]:
        return [self.event() | self.totals()] if self._include_usage else []

    def fail(self, failure: Failure) -> Iterable[Object]:
        return [failure.for_openai()]

    def whole(self, samples: Sequence[Chunk]) -> Object:
        self.usages = {sample.index: sample.usage for sample in samples if sample.usage}
        choices = map(self.choice, samples)  # each is made as the reply is encoded
        return {**self._head, "object": self.whole_object, "choices": choices, **self.totals()}

    def totals(self) -> Object:
        # A prompt counts once, however many samples share it. What the others reuse of the first's work is no hit.
        prompt = cached = 0
        for first in range(0, len(self.usages), self._n):
            prompt += self.usages[first].prompt_tokens
            cached += min(self.usages[index].cached_tokens for index in range(first, first + self._n))
        completion = sum(usage.completion_tokens for usage in self.usages.values())
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}}
