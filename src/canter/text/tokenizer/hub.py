"""The tokenizer of a Hugging Face folder."""

import base64
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from canter.checkpoint.files import contents, read_json
from canter.errors import ModelError, UnsupportedError
from canter.text.tokenizer import gguf
from canter.text.tokenizer.vocabulary import Frame, Vocabulary, as_model_error, bytes_to_piece, looks_like_control

_RESERVED = 258
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON file that a folder need not have."""
    return read_json(path) if path.is_file() else {}


def read(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    settings = read_settings(folder / "special_tokens_map.json") | read_settings(folder / "tokenizer_config.json")
    if not path.is_file() and (folder / "tiktoken.model").is_file() and _is_moonshots(settings):
        return _read_tiktoken(folder / "tiktoken.model", settings)
    if not path.is_file():
        raise ModelError(f"{folder} has no tokenizer.json. Save one there with transformers, or use a GGUF.")
    with as_model_error(str(path)), contents(path) as data:
        encoder = tokenizers.Tokenizer.from_str(data[:].decode("utf-8-sig"))
    encoder.no_truncation()
    encoder.no_padding()
    _add_missing_tokens(encoder, settings)

    named = _named(settings, encoder.token_to_id)
    added = encoder.get_added_tokens_decoder()
    for entry in added.values():
        entry.special = entry.special or looks_like_control(entry.content)

    stages = repr(encoder.normalizer) + repr(encoder.pre_tokenizer) + repr(encoder.decoder)
    byte_level = "ByteLevel" in stages
    word_piece = isinstance(encoder.model, tokenizers.models.WordPiece)
    if not byte_level and not word_piece and "▁" not in stages:
        raise UnsupportedError(f"{path} is none of the kinds supported: byte-level BPE, SentencePiece and WordPiece.")

    def piece(token: int) -> str | None:
        """As a GGUF spells it, where a piece that begins a word has a space before it."""
        own: str | None = encoder.id_to_token(token)
        if own is None or not word_piece or token in added:
            return own
        return own[2:] if own.startswith("##") else gguf.SPACE + own

    leading, between, trailing, typed = _frame(encoder)
    if not leading and settings.get("add_bos_token") and "bos_token" in named:
        leading = (named["bos_token"],)
    return Vocabulary(
        size=max(encoder.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1),
        piece=piece,
        find=encoder.token_to_id,
        added=added,
        byte_level=byte_level,
        space_prefix=word_piece or (not byte_level and _begins_with_space(encoder)),
        named=named,
        leading=leading,
        trailing=trailing,
        between=between,
        typed=typed,
        build=lambda text: encoder,
    )


def _is_moonshots(settings: dict[str, Any]) -> bool:
    """A file of ranks does not say how text is split. That is in the tokenizer's class, and only this one is known."""
    return settings.get("tokenizer_class") == "TikTokenTokenizer"


def _read_tiktoken(path: Path, settings: dict[str, Any]) -> Vocabulary:
    """Moonlight's file has a line of base64 and a rank for each token. Reserved ids follow, named in the settings."""
    with contents(path) as data:
        rows = sorted((line.split() for line in data[:].strip().splitlines()), key=lambda row: int(row[1]))
    pieces = [bytes_to_piece(base64.b64decode(spelling)) for spelling, _ in rows]
    types = [gguf.NORMAL] * len(pieces)
    for token in range(len(pieces), len(pieces) + _RESERVED):
        entry = settings.get("added_tokens_decoder", {}).get(str(token), {})
        pieces.append(entry.get("content", f"<|reserved_token_{token}|>"))
        types.append(gguf.CONTROL if entry.get("special", True) else gguf.USER_DEFINED)
    keys = {"model": "gpt2", "pre": "kimi-k2", "tokens": pieces, "token_type": np.array(types)}
    vocabulary = gguf.read({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return replace(vocabulary, named=_named(settings, vocabulary.find))


def _named(settings: dict[str, Any], find: Callable[[str], int | None]) -> dict[str, int]:
    named = {}
    for name, value in settings.items():
        piece = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(piece, str) and (token := find(piece)) is not None:
            named[name] = token
    return named


def _add_missing_tokens(encoder: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Some folders list their newest tokens in tokenizer_config.json alone."""
    for token, entry in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if encoder.id_to_token(int(token)) is None:
            flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
            encoder.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _begins_with_space(encoder: tokenizers.Tokenizer) -> bool:
    return bool(encoder.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))


def _frame(encoder: tokenizers.Tokenizer) -> Frame:
    """The tokens that the post-processor adds."""
    one, pair = encoder.encode("a"), encoder.encode("a", "a")
    own = [index for index, added in enumerate(one.special_tokens_mask) if not added]
    if not own:
        return Frame((), (), (), False)
    between = takewhile(lambda index: pair.special_tokens_mask[index], range(own[-1] + 1, len(pair)))
    before, after = one.ids[: own[0]], one.ids[own[-1] + 1 :]
    return Frame(tuple(before), tuple(pair.ids[index] for index in between), tuple(after), any(pair.type_ids))
