"""The half of a `Backend` that deals in text, and so needs no weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from canter.api.preprocessor import Preprocessor
from canter.api.protocol import Chat, Completion, EmbedRequest, ModelInfo, PreparedRequest, Request, RerankRequest
from canter.api.values import token_ids
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.encoding import PreparedTexts

# Text that is only counted may be longer than the context, but tokenizing takes some 300 bytes a token.
_MAX_COUNTED = 2**18


class Frontend:
    def __init__(self, preprocessor: Preprocessor, info: ModelInfo) -> None:
        self.preprocessor = preprocessor
        self.tokenizer = preprocessor.tokenizer
        self.info = info

    def prepare(self, request: Request) -> PreparedRequest:
        self.info.require("generate")
        return self.preprocessor.prepare(request)

    def prepare_texts(self, request: EmbedRequest | RerankRequest) -> "PreparedTexts":
        from canter.api.encoding import prepare_texts

        return prepare_texts(request, self.tokenizer, self.info)

    def count(self, given: Chat | Completion) -> int:
        self.info.require("generate")
        return len(self.preprocessor.render(given, self._countable)[0])

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special, self._countable)

    def detokenize(self, tokens: Sequence[int]) -> str:
        if len(tokens) > self._countable:
            raise RequestError(f"tokens has {len(tokens):,} ids, over the limit of {self._countable:,}", "tokens")
        return self.tokenizer.decode(token_ids("tokens", tokens))

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token)

    @property
    def _countable(self) -> int:
        return max(_MAX_COUNTED, self.info.context)
