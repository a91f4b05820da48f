"""A model's tokens, as constraints see them."""

import re
from collections.abc import Collection
from functools import cached_property

from canter.text.spellings import Spellings

_SPECIAL = b"\xff"  # llguidance never takes a token that starts with this byte for text
# llguidance has all forced text tokenized again for each token, but enforces only the first token of the result. It
# also drops the last few, and lookahead guesses no more than 15.
_FORCED_TOKENS = 24


class TokenIndex:
    """Each logit's bytes, as the answer's parser will see them. llguidance's `TokenizerWrapper` reads this too."""

    def __init__(self, spellings: Spellings, logits: int, end_tokens: Collection[int]) -> None:
        self.spellings = spellings
        self.end_tokens = end_tokens
        tokenizer = spellings.tokenizer
        tokenizer.prepare()  # or the engine's thread would be the one to wait for it
        self.bos_token_id = None
        self.eos_token_id = min(end_tokens, default=0)
        self.tokens = []
        for token in range(logits):
            is_text = token not in end_tokens and spellings[token]
            self.tokens.append(
                spellings[token] if is_text else _SPECIAL + (tokenizer.token_bytes(token) or b"<[%d]>" % token)
            )
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._matching: dict[bytes, list[int]] = {}

    def __call__(self, text: bytes) -> list[int]:
        """The first tokens of the text that a grammar forces: all of them, or at least `_FORCED_TOKENS`."""
        size = 6 * _FORCED_TOKENS
        while True:
            tokens = self.spell(text[:size].decode(errors="ignore"))
            if len(tokens) >= _FORCED_TOKENS or size >= len(text):
                return tokens
            size *= 2

    def spell(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, if possible as the model would write it."""
        data = text.encode()
        # Text at the start gains a space from SentencePiece, and text after a newline does not.
        for lead in ("", "\n"):
            tokens = self.spellings.tokenizer.encode(lead + text)
            spellings = [self.tokens[token] if token < len(self.tokens) else _SPECIAL for token in tokens]
            for start in range(3 if lead else 1):
                if b"".join(spellings[start:]) == data:
                    return tokens[start:]
        return [self._bytes.get(byte, self.eos_token_id) for byte in data]  # a grammar refuses that end token

    def matching(self, pattern: bytes) -> list[int]:
        """The tokens of text in which a regex is found. Only the first call for a pattern is slow."""
        if pattern not in self._matching:
            search = re.compile(pattern, re.DOTALL).search
            self._matching[pattern] = [
                t for t, piece in enumerate(self.tokens) if piece[:1] != _SPECIAL and search(piece)
            ]
        return self._matching[pattern]

    @cached_property
    def by_piece(self) -> dict[bytes, list[int]]:
        """SentencePiece has two tokens for some bytes."""
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.tokens):
            tokens.setdefault(piece, []).append(token)
        return tokens

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.tokens))
