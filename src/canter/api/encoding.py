"""From a request for vectors or scores to token ids, and from the model's numbers to the answer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.api.protocol import EmbedRequest, ModelInfo, RerankRequest
from canter.api.values import Integer, String, Switch, token_ids
from canter.errors import ContextLengthError, RequestError
from canter.runtime.texts import WholeText
from canter.text.passages import Passage, PassageFormat, Passages
from canter.text.tokenizer import Tokenizer

_TRUNCATE = Switch("Cut what is too long.")
_TEXT = String("A text.")
_ADVICE = "split it, or ask for it to be cut with truncate (--truncate on the command line)"


@dataclass(frozen=True)
class PreparedTexts:
    """Checked and tokenized."""

    texts: list[WholeText]
    dimensions: int
    normalized: bool

    @property
    def tokens(self) -> int:
        return sum(len(text.tokens) for text in self.texts)

    def finish(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """From some of the model's rows to the caller's."""
        rows = rows[:, : self.dimensions]
        if not self.normalized:
            return rows
        # A running sum has one order on every CPU, which NumPy does not promise of `sum`.
        squares = np.square(rows, dtype=np.float64).cumsum(axis=1)[:, -1:]
        return np.asarray(rows / np.maximum(np.sqrt(squares), 1e-12), np.float32)


def prepare_texts(request: EmbedRequest | RerankRequest, tokenizer: Tokenizer, info: ModelInfo) -> PreparedTexts:
    info.require("embed" if isinstance(request, EmbedRequest) else "rerank")
    assert info.passage_format and info.dimensions
    passages = Passages(tokenizer, info.passage_format, info.context, _TRUNCATE.checked("truncate", request.truncate))
    if isinstance(request, RerankRequest):
        query = _TEXT.checked("query", request.query)
        tokens = _named("query", "query", info, passages.encode, query)

        def pair(document: Any) -> Passage:
            return passages.pair(query, tokens, _TEXT.checked("a document", document))

        return PreparedTexts(_texts(request, pair, info), 1, False)

    prefix, width = _prefix(info.passage_format, request.prompt), info.dimensions
    if request.dimensions is not None:
        width = Integer("The length of a vector.", 1, width).checked("dimensions", request.dimensions)

    def single(text: Any) -> Passage:
        if isinstance(text, str):
            return passages.text(prefix + text)
        if request.prompt is not None:
            raise RequestError("a prompt goes before text, and not before token ids")
        return passages.ids(token_ids("what is not text", text))

    normalized = info.passage_format.normalized or request.normalize or request.dimensions is not None
    return PreparedTexts(_texts(request, single, info), width, normalized)


def _prefix(format: PassageFormat, name: str | None) -> str:
    name = format.default_prompt if name is None else _TEXT.checked("prompt", name)
    if name is not None and name not in format.prompts:
        known = f"it has {', '.join(format.prompts)}" if format.prompts else "put any prefix in the texts themselves"
        raise RequestError(f"the model's files have no prompt named {brief(name)}; {known}", "prompt")
    return "" if name is None else format.prompts[name]


def _texts(request: EmbedRequest | RerankRequest, read: Callable[[Any], Passage], info: ModelInfo) -> list[WholeText]:
    given, beside = (request.texts, "") if isinstance(request, EmbedRequest) else (request.documents, " with the query")
    field = request.label.partition("[")[0]
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise RequestError(f"{field} must be a list, not {brief(given)}", field)
    texts = []
    for index, each in enumerate(given, request.first):
        name = request.label.format(index)
        tokens, second = _named(name, field, info, read, each)
        if len(tokens) > info.context:
            message = f"{name}{beside} has {len(tokens)} tokens, and the model reads at most {info.context}"
            raise ContextLengthError(f"{message}: {_ADVICE}", field)
        if not tokens:
            raise RequestError(f"{name} has no tokens", field)
        if not 0 <= min(tokens) <= max(tokens) < info.vocabulary:
            message = f"{name} has a token id outside the model's vocabulary of {info.vocabulary}"
            raise RequestError(f"{message}: send text, as LangChain does with check_embedding_ctx_length=False", field)
        texts.append(WholeText(np.array(tokens, np.int32), second))
    return texts


def _named(name: str, field: str, info: ModelInfo, read: Callable[[Any], Any], given: Any) -> Any:
    """What `read` makes of one text. An error says which text it was."""
    try:
        return read(given)
    except ContextLengthError:
        message = f"{name} has {len(given)} characters, and the model reads at most {info.context} tokens: {_ADVICE}"
        raise ContextLengthError(message, field) from None
    except RequestError as error:
        raise RequestError(f"{name}: {error}", field) from None
