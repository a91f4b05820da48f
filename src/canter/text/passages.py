"""The tokens that an embedder reads for a text, and a reranker for a query and a document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from canter.errors import ContextLengthError, ModelError
from canter.text.tokenizer import Tokenizer

_COUNTED = 1 << 15  # tokens. A text that is far longer is refused by its characters, since counting takes memory.
_CHARACTERS_PER_TOKEN = 16  # a first guess at how much of a text holds more tokens than will be kept
_MOST_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True, kw_only=True)
class PassageFormat:
    """What a model's files say about its texts and its vectors."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt: str | None = None
    lowercase: bool = False
    normalized: bool = False  # vectors have a length of 1
    question: str | None = None  # what a decoder is asked about a pair, with {query} and {document} in it


class Passage(NamedTuple):
    tokens: list[int]
    second: int | None = None  # where the tokens of the second type begin


class Passages:
    """With `truncate`, a passage is cut to fit the `context`. Otherwise it is whole, for the caller to refuse."""

    def __init__(self, tokenizer: Tokenizer, format: PassageFormat, context: int, truncate: bool) -> None:
        self._tokenizer, self._format, self._context, self._truncate = tokenizer, format, context, truncate
        self._frame = tokenizer.frame

    def text(self, text: str) -> Passage:
        return self.framed(self.encode(text))

    def framed(self, tokens: Sequence[int]) -> Passage:
        """Between the model's own first and last tokens, which cutting spares."""
        leading, _, trailing, _ = self._frame
        room = max(self._context - len(leading) - len(trailing), 0) if self._truncate else None
        return Passage([*leading, *tokens[:room], *trailing])

    def ids(self, tokens: list[int]) -> Passage:
        """Those who send ids may or may not have added the model's first and last tokens."""
        leading, trailing = list(self._frame.leading), list(self._frame.trailing)
        start = len(leading) if tokens[: len(leading)] == leading else 0
        stop = -len(trailing) if trailing and tokens[-len(trailing) :] == trailing else None
        return self.framed(tokens[start:stop])

    def pair(self, query: str, query_tokens: list[int], document: str) -> Passage:
        if self._format.question:
            return self._question(self._format.question, query, document)
        leading, between, trailing, typed = self._frame
        first, second = self._fitted(query_tokens, self.encode(document), len(leading + between + trailing))
        tokens = [*leading, *first, *between, *second, *trailing]
        return Passage(tokens, len(tokens) - len(second) - len(trailing) if typed else None)

    def encode(self, text: str) -> list[int]:
        return self._read(text.lower() if self._format.lowercase else text)[1]

    def _read(self, text: str) -> tuple[str, list[int]]:
        """All of a text, or if it will be cut, a start so long that its end changes none of the tokens that stay."""
        counted = max(self._context, _COUNTED)
        if len(text) > (most := _MOST_CHARACTERS_PER_TOKEN * counted):  # WordPiece makes no tokens of white space
            if not self._truncate:
                raise ContextLengthError(f"the text has {len(text):,} characters")
            text = text[:most]
        if not self._truncate:
            return text, self._tokenizer.encode(text, limit=counted)
        enough = 2 * self._context + 128
        size = _CHARACTERS_PER_TOKEN * self._context
        while len(tokens := self._tokenizer.encode(text[:size])) < enough and size < len(text):
            size *= 2
        return text[:size], tokens

    def _question(self, question: str, query: str, document: str) -> Passage:
        """A control token's name in either text stays text."""
        opening, _, rest = question.partition("{query}")
        middle, found, closing = rest.partition("{document}")
        if not found:
            raise ModelError("the model's template for reranking must have {query} and then {document}")
        tokenizer = self._tokenizer

        def encode(before: str, text: str) -> list[int]:
            return tokenizer.encode_quoted(before + tokenizer.quote(self._read(text)[0]))[1]

        # Each part ends where a word does, so that apart they have the tokens that they would have together.
        start, end = tokenizer.encode(opening.rstrip(" ")), tokenizer.encode(closing)
        label = middle.lstrip().rstrip(" ")
        space_before, space_after = middle[: middle.index(label)], middle[middle.index(label) + len(label) :]
        first, between = encode(opening[len(opening.rstrip(" ")) :], query + space_before), tokenizer.encode(label)
        first, second = self._fitted(first, encode(space_after, document), len(start + between + end))
        return Passage([*start, *first, *between, *second, *end])

    def _fitted(self, first: list[int], second: list[int], others: int) -> tuple[list[int], list[int]]:
        """The longer text loses its last tokens first."""
        room = max(self._context - others, 0)
        if not self._truncate or len(first) + len(second) <= room:
            return first, second
        shorter = min(len(first), len(second), room // 2)
        kept = shorter if len(first) <= len(second) else room - shorter
        return first[:kept], second[: room - kept]
