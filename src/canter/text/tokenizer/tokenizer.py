"""Text to token ids, and back."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count
from numbers import Integral

import tokenizers

from canter.checkpoint.source import HubText, TextSource
from canter.errors import ContextLengthError, RequestError
from canter.text.tokenizer import gguf, hub
from canter.text.tokenizer.quoting import Quoting
from canter.text.tokenizer.vocabulary import Frame, Vocabulary, as_model_error, bytes_to_piece, piece_to_bytes

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_UNMERGED = "\U0010fffd"  # a private-use character, which is spelled in bytes and so joins no neighbour
_SHORT_TEXT = 2048  # characters
_EARLY_TEXTS = 3  # short texts that get a small encoder of their own, before the whole one is worth building
_SLICE = 1 << 14  # characters
_BYTES_PER_TOKEN = 8  # text with fewer for each token of a limit costs little more than text that is within it

_PROJECT_TOKENS = ("<|repo_name|>", "<repo_name>", "<|fim_repo|>", "<reponame>")
_FILE_TOKENS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Tokenizer:
    """A model's tokenizer. It is safe to call from many threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._bytes: dict[int, bytes] = {}
        self._texts = count()
        self._controls = frozenset(token for token, entry in vocabulary.added.items() if entry.special)
        self.bos = vocabulary.named.get("bos_token")
        self.frame = Frame(vocabulary.leading, vocabulary.between, vocabulary.trailing, vocabulary.typed)
        self.space_prefix = vocabulary.space_prefix
        self.end_tokens = vocabulary.end_tokens()
        self.fill_in_middle = vocabulary.fill_in_middle()
        self.named_tokens = {name: vocabulary.piece(token) or "" for name, token in vocabulary.named.items()}

    @classmethod
    def open(cls, source: TextSource) -> "Tokenizer":
        with as_model_error("The model's tokenizer"):
            if isinstance(source, HubText):
                return cls(hub.read(source.folder))
            return cls(gguf.read(source.metadata))

    def __len__(self) -> int:
        return self._vocabulary.size

    def encode(self, text: str, add_special: bool = False, limit: int | None = None) -> list[int]:
        """The ids of `text`, in which a control token's name is that token. `add_special` adds any BOS.

        Text that is far beyond `limit` tokens raises a `ContextLengthError`, at a cost that the limit bounds.
        """
        self._check(text, limit)
        if self._vocabulary.keeps_leading_space and text.startswith((" ", "▁")):
            text = " " + text
        with as_model_error("The model's tokenizer"):
            if not text:
                tokens = []
            elif len(text) < _SHORT_TEXT:
                early = "_encoder" not in vars(self) and next(self._texts) < _EARLY_TEXTS
                encoder = self._vocabulary.build(text) if early else self._encoder
                tokens = encoder.encode(text, add_special_tokens=False).ids
            else:  # only the batch call lets other threads run meanwhile
                tokens = self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [*self.with_bos(tokens), *self._vocabulary.trailing] if add_special else tokens

    def encode_gap(
        self, prefix: str, suffix: str, limit: int | None = None, files: Sequence[tuple[str, str]] = ()
    ) -> list[int]:
        """A prompt that asks for the text between these two. The model must have `fill_in_middle`."""
        assert self.fill_in_middle
        before, after, middle = self.fill_in_middle
        tokens = [before, *self.encode(prefix, limit=limit), after, *self._encode_unspaced(suffix, limit), middle]
        return self.with_bos(self.encode(self._listing(files), limit=limit) + tokens if files else tokens)

    def _listing(self, files: Sequence[tuple[str, str]]) -> str:
        """Other files of a project, each by its name and text, as coding models were trained to see them."""
        project, separator = self._first_known(_PROJECT_TOKENS), self._first_known(_FILE_TOKENS)
        if not separator:
            return "".join(f"{text}\n\n" for _, text in files)
        listed = "".join(f"{separator}{name}\n{text}" for name, text in (*files, ("current", "")))
        return f"{project}project\n{listed}" if project else listed

    def _first_known(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if self.token_id(name) is not None), None)

    def prepare(self) -> None:
        """Index the whole vocabulary now. A server would otherwise pause for it during an early request."""
        _ = self._encoder

    def with_bos(self, tokens: list[int]) -> list[int]:
        """Begin with what the model expects before any text, once."""
        leading = list(self._vocabulary.leading)
        return tokens if tokens[: len(leading)] == leading else leading + tokens

    def quote(self, text: str) -> str:
        """Mark the names of control tokens in `text`, so that `encode_quoted` leaves them as text."""
        return self._quoting.quote(text)

    def encode_quoted(self, text: str, limit: int | None = None) -> tuple[str, list[int]]:
        """Take text that was put together from quoted parts and others, and give it unmarked, with its ids."""
        plain = self._quoting.unquote(text)
        if plain == text:
            return text, self.encode(text, limit=limit)
        self._check(plain, limit)
        with as_model_error("The model's tokenizer"):
            return plain, self._quoting.encode(text, self._encoder)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens' names included. Bytes that make no character become U+FFFD."""
        tokens = list(ids)
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= int(token) < len(self):
                raise RequestError(f"{token!r} is not a token id: the vocabulary has {len(self)} tokens.", "tokens")
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.space_prefix else text

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text. A model's spare logits, past the vocabulary, add nothing."""
        spelling = self._bytes.get(token)
        if spelling is None:
            if not 0 <= token < len(self):
                return b""
            spelling = self._bytes[token] = self._spell(token)
        return spelling

    def is_control(self, token: int) -> bool:
        return token in self._controls

    def token_id(self, text: str) -> int | None:
        """The token that is exactly `text`, if there is one."""
        token = self._vocabulary.find(text)
        if token is not None and self.token_bytes(token) == text.encode():
            return token
        if not self._vocabulary.byte_level:
            return self._vocabulary.find(text.replace(" ", "▁"))
        return self._vocabulary.find(bytes_to_piece(text.encode()))

    def _encode_unspaced(self, text: str, limit: int | None) -> list[int]:
        """The ids of text that goes on from other text, without the space that SentencePiece puts first."""
        if not self._vocabulary.space_prefix:
            return self.encode(text, limit=limit)
        _check_text(text)
        return self.encode(_UNMERGED + text, limit=limit)[len(self.encode(_UNMERGED)) :]

    def _check(self, text: str, limit: int | None) -> None:
        _check_text(text)
        if limit is None or len(text) <= _SLICE or len(text.encode()) <= _BYTES_PER_TOKEN * limit:
            return
        # Characters prove nothing, since a token can have hundreds, so count the tokens of slices. A cut changes
        # only the few tokens around it, which the halving and the allowance for each slice more than cover.
        swallows_spaces = any(entry.lstrip or entry.rstrip for entry in self._vocabulary.added.values())
        least = 0
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE]
            least += len(self.encode(part.strip() if swallows_spaces else part)) // 2 - 8
            if least > limit:
                raise ContextLengthError(f"the text has {len(text):,} characters, which are far over {limit} tokens")

    def _spell(self, token: int) -> bytes:
        piece = self._vocabulary.piece(token) or ""
        if token in self._controls:
            return piece.encode()
        if not self._vocabulary.byte_level:
            byte = _BYTE_PIECE.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
        if token in self._vocabulary.added:
            return piece.encode()
        return piece_to_bytes(piece)

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        with as_model_error("The model's tokenizer"):
            return self._vocabulary.build(None)

    @cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self._vocabulary.added)


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"Only text can be tokenized, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The text is not valid Unicode: it has the lone surrogate {text[error.start]!a}.") from None
