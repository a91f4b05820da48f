"""What a tokenizer is made of, whichever kind of file it came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import tokenizers

from canter.errors import CanterError, ModelError

# Files often name only the base model's end of text, and a chat model would then run on past its turn.
END_MARKERS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|EOT|>",
    "<EOT>",
    "▁<EOT>",
    "[EOS]",
    "[EOT]",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|repo_name|>",
)

FILL_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_INVISIBLE = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}
_FROM_LATIN_1 = {byte: character for character, byte in _TO_LATIN_1.items()}


class FillInMiddle(NamedTuple):
    prefix: int
    suffix: int
    middle: int


class Frame(NamedTuple):
    """The tokens that an encoder expects around a text, or around a pair of them."""

    leading: tuple[int, ...]
    between: tuple[int, ...]
    trailing: tuple[int, ...]
    typed: bool  # a pair's second text has a token type of its own


@dataclass(frozen=True)
class Vocabulary:
    """A piece is a token as its file spells it: with `Ġ` or `▁` for a space, unless it is an added token."""

    size: int
    piece: Callable[[int], str | None]
    find: Callable[[str], int | None]
    added: Mapping[int, tokenizers.AddedToken]  # matched whole, before any splitting; `special` ones are controls
    byte_level: bool  # otherwise SentencePiece's spelling
    space_prefix: bool  # encoding puts a space before the text
    named: Mapping[str, int]  # bos_token, eos_token and so on, as templates call them
    leading: tuple[int, ...]  # what `add_special` puts before the text
    trailing: tuple[int, ...]  # and after it
    build: Callable[[str | None], tokenizers.Tokenizer]  # an encoder that is right for this text, or for any
    between: tuple[int, ...] = ()  # as in `Frame`
    typed: bool = False
    listed_ends: tuple[int, ...] = ()  # end tokens besides the named ones
    keeps_leading_space: bool = False  # the encoder would take a text's own first space for the prefix, and must not

    def end_tokens(self) -> frozenset[int]:
        markers = set(END_MARKERS)
        if self.find("<|return|>") is not None:
            markers.remove("<|end|>")  # in the Harmony format it closes one message of several
        if self.find("<|observation|>") is not None:
            markers |= {"<|observation|>", "<|user|>"}  # GLM ends its turn by opening the next
        named = [self.named.get(name) for name in ("eos_token", "eot_token", "eom_token")]
        tokens = (*named, *self.listed_ends, *map(self.find, markers))
        return frozenset(token for token in tokens if token is not None and 0 <= token < self.size)

    def fill_in_middle(self) -> FillInMiddle | None:
        for markers in FILL_MARKERS:
            tokens = [token for token in map(self.find, markers) if token is not None]
            if len(tokens) == len(markers):
                return FillInMiddle(*tokens)
        return None


def bytes_to_piece(data: bytes) -> str:
    return data.decode("latin-1").translate(_FROM_LATIN_1)


def piece_to_bytes(piece: str) -> bytes:
    return piece.translate(_TO_LATIN_1).encode("latin-1", errors="replace")


def looks_like_control(piece: str) -> bool:
    """Whether an added token marks a turn or a role, as several families' files fail to say."""
    bracketed = piece.startswith(("<|", "<｜")) and piece.endswith(("|>", "｜>"))
    return bracketed or piece in END_MARKERS or piece == "<start_of_turn>"


@contextmanager
def as_model_error(what: str) -> Iterator[None]:
    """Turn a failure on a damaged file into a `ModelError`.

    `tokenizers` raises plain `Exception`s, and Rust's panics derive from `BaseException` alone.
    """
    try:
        yield
    except (CanterError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ModelError(f"{what} is not valid: {error}") from error
