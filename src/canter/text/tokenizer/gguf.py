"""A tokenizer rebuilt from the vocabulary in a GGUF file."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from canter.errors import ModelError, UnsupportedError
from canter.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, recognize
from canter.text.tokenizer.vocabulary import END_MARKERS, Vocabulary, looks_like_control

T = TypeVar("T")

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # GGUF's token types
SPACE = "▁"
_NAMED = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
_GEMMA_USER_DEFINED = re.compile(r"<.+>|\[.+\]|▁▁+|\n+|\t+")
_LONGEST_MERGED = 512  # characters; trying every split of a piece takes quadratic time


def read(metadata: Mapping[str, Any]) -> Vocabulary:
    file = _File(metadata)
    if file.model == "gpt2":
        return _ByteLevel(file).vocabulary()
    if file.model == "bert":
        return _word_piece(file)
    if file.model == "t5":
        return _unigram(file)
    if "gemma4" in (file.model, file.get("pre", str, "")):  # Ollama calls the model "llama"
        return _Gemma4(file).vocabulary()
    return _SentencePiece(file).vocabulary()


class _File:
    """The tokenizer's keys, checked."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.architecture = str(metadata.get("general.architecture", ""))
        self.model = self.get("model", str)
        if self.model not in ("gpt2", "llama", "gemma4", "bert", "t5"):
            raise UnsupportedError(
                f"The tokenizer {self.model!r} is not supported, only byte-level BPE, SentencePiece and WordPiece."
            )
        self.pieces: list[str] = self.get("tokens", list)
        self.ids = dict(zip(self.pieces, range(len(self.pieces)), strict=True))
        self.types = self.per_token("token_type", np.full(len(self.pieces), NORMAL))

    def has(self, key: str) -> bool:
        return f"tokenizer.ggml.{key}" in self._metadata

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(value, kind):
            raise ModelError(
                f"The GGUF key tokenizer.ggml.{key} is {'missing' if value is None else 'of the wrong type'}."
            )
        return value

    def per_token(self, key: str, default: np.ndarray | None = None) -> np.ndarray:
        values = self.get(key, np.ndarray, default)
        if len(values) < len(self.pieces):
            raise ModelError(
                f"The GGUF key tokenizer.ggml.{key} has {len(values)} values for {len(self.pieces)} tokens."
            )
        return values[: len(self.pieces)]

    def named(self, **defaults: int) -> dict[str, int]:
        found = {name: self.get(f"{key}_token_id", int, defaults.get(name, -1)) for name, key in _NAMED.items()}
        return {f"{name}_token": token for name, token in found.items() if 0 <= token < len(self.pieces)}

    def added(self) -> dict[int, AddedToken]:
        # GGUF does not record that Phi's markers swallow the white space after them, and Phi-4's that before them too.
        strip_after, strip_before = self.architecture == "phi3", "<|im_sep|>" in self.ids
        tokens = np.flatnonzero((self.types >= UNKNOWN) & (self.types <= USER_DEFINED)).tolist()
        tokens += [self.ids[marker] for marker in (*END_MARKERS, "<start_of_turn>") if marker in self.ids]
        added = {}
        for token in tokens:
            if piece := self.pieces[token]:
                control = self.types[token] != USER_DEFINED or looks_like_control(piece)
                strips = strip_after and piece not in ("<unk>", "<s>", "<|endoftext|>")
                added[token] = AddedToken(
                    piece, special=bool(control), normalized=False, lstrip=strips and strip_before, rstrip=strips
                )
        return added


class _Builder:
    """Indexing every merge takes longer than the rest of a launch, so one text can be given just its own merges."""

    added: dict[int, AddedToken]
    named: dict[str, int]
    adds_bos: bool
    alphabet: list[str]  # the pieces that a text may need, besides its own characters
    space_prefix = False
    keeps_leading_space = False

    def __init__(self, file: _File) -> None:
        self.file = file

    def vocabulary(self) -> Vocabulary:
        file = self.file

        def adds(name: str, default: bool) -> tuple[int, ...]:
            token = self.named.get(f"{name}_token")
            return (token,) if token is not None and file.get(f"add_{name}_token", bool, default) else ()

        return Vocabulary(
            size=len(file.pieces),
            piece=file.pieces.__getitem__,
            find=file.ids.get,
            added=self.added,
            byte_level=file.model == "gpt2",
            space_prefix=self.space_prefix,
            keeps_leading_space=self.keeps_leading_space,
            named=self.named,
            listed_ends=tuple(file.get("eos_token_ids", np.ndarray, np.empty(0, int)).tolist()),
            leading=adds("bos", self.adds_bos),
            trailing=adds("eos", False),
            build=self.build,
        )

    def build(self, text: str | None) -> tokenizers.Tokenizer:
        if text is None:
            return self._assemble(self.model(self.file.ids), list(self.added.values()))
        added = [entry for entry in self.added.values() if entry.content in text]
        pieces = {*self.alphabet, *text, *(entry.content for entry in added)}
        # With no merges, the encoder spells out each word just as the model is given it.
        spelled = self._assemble(models.BPE(self._known(pieces), []), added).encode(text)
        longest = max(map(len, self.file.pieces), default=0)
        for _, group in groupby(zip(spelled.word_ids, spelled.tokens, strict=True), key=itemgetter(0)):
            word = "".join(letter for _, letter in group)
            for length in range(1, min(longest, len(word)) + 1):
                pieces.update(word[start : start + length] for start in range(len(word) - length + 1))
        return self._assemble(self.model(self._known(pieces)), added)

    def _known(self, pieces: set[str]) -> dict[str, int]:
        return {piece: self.file.ids[piece] for piece in pieces if piece in self.file.ids}

    def _pairs(self, merges: Iterable[str], ids: dict[str, int]) -> list[Any]:
        """Those of the file's merges that make one of `ids`."""
        if ids is not self.file.ids:
            wanted = {f"{piece[:cut]} {piece[cut:]}" for piece in ids for cut in range(1, len(piece))}
            merges = filter(wanted.__contains__, merges)
        return [tuple(merge.split(" ")) for merge in merges]

    def _assemble(self, model: models.BPE, added: list[AddedToken]) -> tokenizers.Tokenizer:
        encoder = self.pipeline()
        encoder.model = model
        encoder.add_tokens(added)
        return encoder

    def pipeline(self) -> tokenizers.Tokenizer:
        """Every stage but the model."""
        raise NotImplementedError

    def model(self, ids: dict[str, int]) -> models.BPE:
        raise NotImplementedError


class _ByteLevel(_Builder):
    def __init__(self, file: _File) -> None:
        super().__init__(file)
        self.pre_tokenizer = _pre_tokenizer(file)
        ranked = file.get("pre", str, "") == "kimi-k2" and not file.has("merges")
        self.merges: list[str] | None = None if ranked else file.get("merges", list)
        self.added, self.named, self.adds_bos = file.added(), file.named(), self.pre_tokenizer.adds_bos
        self.alphabet = pre_tokenizers.ByteLevel.alphabet()

    def pipeline(self) -> tokenizers.Tokenizer:
        encoder = tokenizers.Tokenizer(models.BPE())
        if self.file.get("normalizer.nfc", bool, self.pre_tokenizer.nfc):
            encoder.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.pre_tokenizer.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        encoder.decoder = decoders.ByteLevel()
        return encoder

    def model(self, ids: dict[str, int]) -> models.BPE:
        if self.merges is None:  # as in tiktoken, the union with the lowest id comes first
            pieces = [piece for piece in sorted(ids, key=ids.__getitem__) if ids[piece] not in self.added]
            return models.BPE(ids, _splits(pieces, ids), ignore_merges=True)
        return models.BPE(ids, self._pairs(self.merges, ids), ignore_merges=self.pre_tokenizer.whole_words)


def _pre_tokenizer(file: _File) -> PreTokenizer:
    name = file.get("pre", str, "")
    if name in ("", "default"):
        name = recognize(file.architecture, file.ids) or name or "llama3"
        logging.getLogger(__name__).warning("The GGUF file names no pre-tokenizer; using %s.", name)
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(f"The pre-tokenizer {name!r} is not supported.")
    return PRE_TOKENIZERS[name]


class _SentencePiece(_Builder):
    """SentencePiece joins the pair whose union scores highest, which is BPE with merges in order of score."""

    def __init__(self, file: _File) -> None:
        super().__init__(file)
        self.scores = file.per_token("scores")
        self._repair_types()
        self.added = file.added()
        self.named, self.adds_bos = file.named(unk=0, bos=1, eos=2), True
        prefixes = file.get("add_space_prefix", bool, "gemma" not in file.architecture)
        # Mistral's formats write the space after a control token themselves, so only the text's start needs one.
        usual = "first" if "[INST]" in file.ids else "always"
        self.scheme = file.get("metaspace.prepend_scheme", str, usual) if prefixes else "never"
        self.space_prefix = self.scheme != "never"
        self.keeps_leading_space = self.scheme == "first" and not file.has("metaspace.prepend_scheme")
        self.unknown = file.pieces[self.named["unk_token"]] if "unk_token" in self.named else None
        self.alphabet = [SPACE, self.unknown or SPACE, *(f"<0x{byte:02X}>" for byte in range(256))]

    def _repair_types(self) -> None:
        if self.file.architecture.startswith("gemma"):
            _restore_user_defined(self.file, self.scores)

    def pipeline(self) -> tokenizers.Tokenizer:
        encoder = tokenizers.Tokenizer(models.BPE())
        prefix = [normalizers.Prepend(SPACE)] if self.scheme == "always" else []
        encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        if self.scheme == "first":
            encoder.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
        encoder.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
        return encoder

    def model(self, ids: dict[str, int]) -> models.BPE:
        tokens = np.sort(np.fromiter(ids.values(), np.int64))
        tokens = tokens[self.file.types[tokens] == NORMAL]
        ranked = tokens[np.argsort(-self.scores[tokens], kind="stable")]
        pieces = [self.file.pieces[token] for token in ranked.tolist() if token not in self.added]
        return models.BPE(ids, _splits(pieces, ids), unk_token=self.unknown, fuse_unk=True, byte_fallback=True)


class _Gemma4(_SentencePiece):
    """SentencePiece's spelling, with listed merges in place of scores."""

    def vocabulary(self) -> Vocabulary:
        """The model cannot do without its first token, whatever the first files say."""
        return replace(super().vocabulary(), leading=(self.named["bos_token"],))

    def _repair_types(self) -> None:
        """llama.cpp types the markers of calls and reasoning as user-defined, so that its own parser sees them."""
        file = self.file
        file.types = file.types.copy()
        for token in np.flatnonzero(file.types == USER_DEFINED).tolist():
            if file.pieces[token].startswith("<|") or file.pieces[token].endswith("|>"):
                file.types[token] = CONTROL

    def model(self, ids: dict[str, int]) -> models.BPE:
        pairs = self._pairs(self.file.get("merges", list), ids)
        return models.BPE(ids, pairs, unk_token=self.unknown, fuse_unk=True, byte_fallback=True)


def _word_piece(file: _File) -> Vocabulary:
    """The file puts a space before a piece that begins a word, where WordPiece puts ## before any other."""
    added, lowercase = file.added(), file.get("normalizer.lowercase", bool, True)
    named = file.named(bos=file.get("cls_token_id", int, 101), unk=100)
    separator = file.get("seperator_token_id", int, 102)  # so it is spelled

    def respelled(token: int, piece: str) -> str:
        return piece if token in added else piece[1:] if piece.startswith(SPACE) else "##" + piece

    ids = {respelled(token, piece): token for token, piece in enumerate(file.pieces)}
    unknown = respelled(named["unk_token"], file.pieces[named["unk_token"]])
    encoder = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    strip_accents = file.get("normalizer.strip_accents", bool, lowercase)
    encoder.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    vocabulary = _of_encoder(file, encoder, named)
    return replace(vocabulary, leading=(named["bos_token"],), between=(separator,), trailing=(separator,), typed=True)


def _unigram(file: _File) -> Vocabulary:
    """SentencePiece's other model, which takes the split whose pieces score highest together."""
    named, scores = file.named(bos=0, eos=2, unk=3), file.per_token("scores").tolist()
    encoder = tokenizers.Tokenizer(models.Unigram(list(zip(file.pieces, scores, strict=True)), named["unk_token"]))
    if file.has("precompiled_charsmap"):
        encoder.normalizer = normalizers.Precompiled(file.get("precompiled_charsmap", np.ndarray).tobytes())
    scheme = "always" if file.get("add_space_prefix", bool, True) else "never"
    collapse = [pre_tokenizers.WhitespaceSplit()] if file.get("remove_extra_whitespaces", bool, False) else []
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*collapse, pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme)])
    first, last = named["bos_token"], named["eos_token"]
    return replace(_of_encoder(file, encoder, named), leading=(first,), between=(last, last), trailing=(last,))


def _of_encoder(file: _File, encoder: tokenizers.Tokenizer, named: dict[str, int]) -> Vocabulary:
    """For a vocabulary with no merges to index."""
    added = file.added()
    encoder.add_tokens(list(added.values()))
    return Vocabulary(
        size=len(file.pieces),
        piece=file.pieces.__getitem__,
        find=file.ids.get,
        added=added,
        byte_level=False,
        space_prefix=True,
        named=named,
        leading=(),
        trailing=(),
        build=lambda text: encoder,
    )


def _restore_user_defined(file: _File, scores: np.ndarray) -> None:
    """Ollama's converter types Gemma's user-defined pieces, such as `<table>` and runs of spaces, as normal ones.

    They keep their score of 0. Tags and runs of white space are the only kinds that Gemma has.
    """
    file.pieces, file.types = list(file.pieces), file.types.copy()
    for token in np.flatnonzero((scores == 0) & np.isin(file.types, (NORMAL, USER_DEFINED))).tolist():
        if _GEMMA_USER_DEFINED.fullmatch(file.pieces[token]):
            piece = file.pieces[token].replace(SPACE, " ")  # it is matched before spaces are respelled
            file.pieces[token], file.types[token], file.ids[piece] = piece, USER_DEFINED, token


def _splits(pieces: Iterable[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Each way to make each piece of two others, the longest left part first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        if len(piece) <= _LONGEST_MERGED
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
