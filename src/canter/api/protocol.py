"""A request in, events out: all that a server needs of a model."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from canter.api.options import Options
from canter.decoding.constraints import Constraint
from canter.decoding.job import Job, Load, Token, Usage
from canter.errors import RequestError
from canter.text.answer import AnswerFormat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from canter.api.encoding import PreparedTexts
    from canter.text.passages import PassageFormat

Message: TypeAlias = Mapping[str, Any]  # OpenAI's chat shape, with `reasoning_content`
Tool: TypeAlias = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters", "strict"}}
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Task: TypeAlias = Literal["generate", "embed", "rerank"]
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]

_MODELS_FOR = {"generate": "a chat model", "embed": "an embedding model", "rerank": "a reranker"}


@dataclass(frozen=True)
class Completion:
    """Text or token ids to continue, with no template."""

    prompt: str | Sequence[int]
    suffix: str | None = None  # fill in the middle
    score_prompt: bool = False  # the first chunk then has `prompt_tokens`
    files: Sequence[tuple[str, str]] = ()  # with a suffix: the names and texts of others, which the model sees first


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str | Mapping[str, Any] = "auto"  # "auto", "none", "required", or a named tool in OpenAI's shape
    parallel_tool_calls: bool = True
    reasoning: bool | Effort | None = None  # None leaves it to the template
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """What a caller asks for, in any interface."""

    input: Completion | Chat
    options: Options = field(default_factory=Options)
    n: int = 1  # samples of the one prompt
    group: str | None = None  # requests of one group take their turns as if they were one request


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    """A request that is checked and tokenized, with nothing left to chance: any process gives it the same answer."""

    job: Job  # the engine's part, which each sample runs with a seed of its own
    n: int
    answer_format: AnswerFormat
    rule: tuple[str | None, Any]  # the name and value of the option, if any, that constrains the text
    reasoning_budget: int | None
    constraint: Constraint | None = None  # compiled from the three above; all else is plain data

    @property
    def prompt(self) -> Sequence[int]:
        return self.job.prompt


@dataclass(frozen=True)
class EmbedRequest:
    texts: Iterable[str | Sequence[int]]
    dimensions: int | None = None
    prompt: str | None = None  # the name of one of the model's stored prefixes
    truncate: bool = False
    normalize: bool = False  # even if the model's files do not say so
    label: str = "texts[{}]"  # what an error calls a text
    first: int = 0  # the number that it gives the first


@dataclass(frozen=True)
class RerankRequest:
    query: str
    documents: Iterable[str]
    truncate: bool = False
    label: str = "documents[{}]"  # as in `EmbedRequest`
    first: int = 0


@dataclass(frozen=True)
class ToolCallDelta:
    """A call's first delta has its id and name; the pieces of `arguments` join into JSON."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


@dataclass(frozen=True)
class Chunk:
    """What one sample gained in a step. Its last chunk has `finish_reason` and `usage`."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCallDelta] = ()
    tokens: Sequence[Token] = ()
    prompt_tokens: Sequence[Token] = ()
    finish_reason: FinishReason | None = None
    stop: str | None = None  # the stop string that ended the answer
    usage: Usage | None = None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    architecture: str
    parameters: int
    format: str  # the format that holds most of the weights
    weight_bytes: int
    context: int
    vocabulary: int
    chat_template: str | None
    reasons: bool  # whether its answers can begin with reasoning
    fills_in_middle: bool
    adapters: tuple[str, ...] = ()  # their names
    task: Task = "generate"
    dimensions: int | None = None  # the length of an embedder's vectors; 1 for a reranker
    passage_format: "PassageFormat | None" = None  # of those two

    def require(self, task: Task) -> None:
        if task != self.task:
            own, needed = _MODELS_FOR[self.task], _MODELS_FOR[task]
            raise RequestError(f"{self.name} is {own}, and cannot {task}: that takes {needed}", "model")


class Backend(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def prepare(self, request: Request) -> PreparedRequest:
        """Check, render and tokenize. It may take a while, and it raises every `RequestError` that it can foresee."""

    def chunks(
        self, prepared: PreparedRequest, *, stream: bool = True, paced: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Run a request; closing the generator cancels it. Without `stream`, a chunk has hundreds of tokens.

        With `paced`, steps that come in quick succession are one chunk. A sample's first and last never wait.
        """

    def prepare_texts(self, request: EmbedRequest | RerankRequest) -> "PreparedTexts":
        """As `prepare`."""

    async def encode(self, prepared: "PreparedTexts") -> "NDArray[np.float32]":
        """A row for each text: its vector, or its score. Cancelling the call cancels the work."""

    def count(self, given: Completion | Chat) -> int:
        """The length of the prompt in tokens, even if it is beyond the context."""

    def tokenize(self, text: str, add_special: bool = False) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str: ...

    def token_bytes(self, token: int) -> bytes: ...

    def load(self) -> Load: ...
