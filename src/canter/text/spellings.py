"""What each token adds to an answer."""

from collections.abc import Iterable

from canter.text.tokenizer import Tokenizer


class Spellings(dict[int, bytes]):
    """Token ids to bytes, filled as it is used. Grammars and parsers both read this, so they see the same text.

    Control tokens add nothing, unless their text is one of `shown`. Nor do the logits that pad a model's vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer, shown: Iterable[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.shown = frozenset(shown)

    def __missing__(self, token: int) -> bytes:
        spelling = self.tokenizer.token_bytes(token)
        if self.tokenizer.is_control(token) and spelling.decode(errors="replace") not in self.shown:
            spelling = b""
        self[token] = spelling
        return spelling

    def showing(self, texts: Iterable[str]) -> "Spellings":
        """With the control tokens among `texts` shown too, so that one can be a stop string."""
        ids = {text: self.tokenizer.token_id(text) for text in texts}
        controls = {text for text, token in ids.items() if token is not None and self.tokenizer.is_control(token)}
        return Spellings(self.tokenizer, self.shown | controls) if controls else self

    def opening(self, token: int) -> bytes:
        """As the first token of a text, where the space that SentencePiece puts before every word is not meant."""
        spelling = self[token]
        added = spelling.startswith(b" ") and not self.tokenizer.decode([token]).startswith(" ")
        return spelling[1:] if added else spelling
