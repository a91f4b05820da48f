"""Constrained answers, through llguidance."""

import ctypes
import re
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from logging import getLogger
from reprlib import repr as brief
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, gbnf_to_lark, regex_to_lark

from canter.decoding.grammar_limits import MAX_STACK_MEGABYTES, check_cost, serialized
from canter.errors import RequestError, UnsupportedError
from canter.text.answer import AnswerFormat
from canter.text.pieces import Pieces
from canter.text.rules import check_size
from canter.text.schema import json_value

_LIMITS = LLParserLimits(verbose_errors=False)
_SPECIAL = b"\xff"  # llguidance never takes a token that starts with this byte for text
# llguidance has all forced text tokenized again for each token, but enforces only the first token of the result. It
# also drops the last few, and lookahead guesses no more than 15.
_FORCED_TOKENS = 24
# llguidance recurses through rules and `$ref`s, and overflowing its stack kills the process. A level takes up to
# 4 KB, and under 1 KB for each character of its source. It limits a schema to 50,000 levels itself.
_MAX_PARTS = 50_000
_MAX_GBNF_RULES = 5_000  # converting a chain of them takes quadratic time
_stack_size_lock = threading.Lock()  # the size is a setting of the whole process
_log = getLogger(__name__)


class Grammar:
    """Where one answer stands in its grammar: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int], field: str) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._field = field

    def copy(self) -> "Grammar":
        """Guesses are never rolled back instead: llguidance's cached mask outlives a rollback, and is then wrong."""
        return Grammar(self._matcher.deep_copy(), self._end_tokens, self._field)

    def write_mask(self, address: int, size: int) -> None:
        mask = self._matcher.compute_bitmask()
        self._check()
        ctypes.memmove(address, mask.ljust(size, b"\0"), size)

    def advance(self, token: int) -> None:
        if token in self._end_tokens:
            if not self._matcher.is_accepting():
                message = f"{self._field} asks for text that this model's tokens cannot spell"
                raise RequestError(message, self._field)
        elif not self._matcher.consume_token(token):
            self._check()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def rehearse(self) -> None:
        """So that a grammar which nothing can match fails before it is queued."""
        self._matcher.compute_bitmask()
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _cause(self._matcher.get_error(), self._field)
            raise RequestError(f"{self._field} cannot be enforced: {cause}", self._field)


class Grammars:
    """Compiles grammars for one model. Safe to call from many threads."""

    def __init__(self, pieces: Pieces, logits: int, end_tokens: Collection[int]) -> None:
        self._pieces = pieces
        self._logits = logits
        self._end_tokens = end_tokens
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def prepare(self) -> None:
        """Index the vocabulary now, and not during the first constrained request."""
        if self._end_tokens:
            self._vocabulary()

    def compile(self, answer_format: AnswerFormat, field: str | None, value: Any) -> Grammar:
        """The grammar of a whole answer. `field` names the option, if any, whose `value` constrains its text."""
        if field is None:
            return self._compile("tools", lambda: [answer_format.grammar("")])
        alone = self._compile(field, lambda: [_lark(field, value)])
        if answer_format.reasoning is None and answer_format.tools is None:
            return alone
        return self._compile(
            "tools" if answer_format.tools else field, lambda: [answer_format.grammar("@part1"), _lark(field, value)]
        )

    def _compile(self, field: str, write: Callable[[], list[str]]) -> Grammar:
        try:
            parts = write()
            check_size(sum(map(len, parts)))
            check_cost(parts)
        except (TypeError, ValueError, RecursionError) as error:  # from writing a caller's value as JSON, say
            raise RequestError(f"{field} is not valid: {error}", field) from None
        matcher = _matcher(self._vocabulary(), serialized(parts))
        grammar = Grammar(matcher, self._end_tokens, field)
        grammar.copy().rehearse()
        for warning in matcher.get_grammar_warnings():
            _log.warning("%s: not enforced: %s", field, warning)
        return grammar

    def _vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                if not self._end_tokens:
                    raise UnsupportedError("this model has no end-of-text token, which a constrained answer needs")
                vocabulary = TokenizerWrapper(_Vocabulary(self._pieces, self._logits, self._end_tokens))
                self._tokenizer = LLTokenizer(vocabulary, eos_token=sorted(self._end_tokens))
            return self._tokenizer


class _Vocabulary:
    """What `TokenizerWrapper` reads: each logit's bytes, as the answer's parser will see them."""

    def __init__(self, pieces: Pieces, logits: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer = pieces.tokenizer
        tokenizer.prepare()  # or the engine's thread would be the one to wait for it
        self.bos_token_id = None
        self.eos_token_id = min(end_tokens)
        self.tokens = [
            (token not in end_tokens and pieces[token])
            or _SPECIAL + (tokenizer.token_bytes(token) or b"<[%d]>" % token)
            for token in range(logits)
        ]
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The first tokens of the text that a grammar forces: all of them, or at least `_FORCED_TOKENS`."""
        size = 6 * _FORCED_TOKENS
        while len(tokens := self._spell(text[:size].decode(errors="ignore"))) < _FORCED_TOKENS and size < len(text):
            size *= 2
        return tokens

    def _spell(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, if possible as the model would write it."""
        data = text.encode()
        # Text at the start gains a space from SentencePiece, and text after a newline does not.
        for lead in ("", "\n"):
            tokens = self._tokenizer.encode(lead + text)
            pieces = [self.tokens[token] if token < len(self.tokens) else _SPECIAL for token in tokens]
            for start in range(3 if lead else 1):
                if b"".join(pieces[start:]) == data:
                    return tokens[start:]
        return [self._bytes.get(byte, self.eos_token_id) for byte in data]  # `advance` refuses that end token


def _matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    """Compiled on a thread whose stack is deep enough for this source."""
    with ThreadPoolExecutor(1, "canter-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(min(4 + len(source) // 1024, MAX_STACK_MEGABYTES) << 20)
            try:
                matcher = thread.submit(LLMatcher, vocabulary, source, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _lark(field: str, value: Any) -> str:
    if field == "json_schema":
        return f"start: {json_value(_schema(value))}"
    if not isinstance(value, str):
        raise RequestError(f"{field} must be a string, not {brief(value)}", field)
    check_size(len(value))
    if field == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it
            raise RequestError("regex ends with a lone backslash", field)
        return f"start: /{regex_to_lark(value, use_ascii='dw')}/" if value else 'start: ""'
    text = re.sub(r"\r\n?", "\n", value.removeprefix("\ufeff"))
    lark = _from_gbnf(text) if re.search(r"^[ \t]*[\w-]+[ \t]*::=", text, re.MULTILINE) else text
    if sum(map(lark.count, ":([")) > _MAX_PARTS:
        raise RequestError(f"grammar is over the limit of {_MAX_PARTS:,} rules and opening brackets", field)
    return lark


def _schema(value: Any) -> Mapping[str, Any]:
    try:
        schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    except Exception as error:  # a model can run any code to make its schema
        raise RequestError(f"json_schema is a model with no JSON Schema: {error}", "json_schema") from error
    if not isinstance(schema, Mapping):
        raise RequestError(f"json_schema must be a dict or a pydantic model, not {brief(value)}", "json_schema")
    return schema


def _from_gbnf(text: str) -> str:
    if text.count("::=") > _MAX_GBNF_RULES:
        raise RequestError(f"grammar is over the limit of {_MAX_GBNF_RULES:,} rules in GBNF", "grammar")
    try:
        lark = gbnf_to_lark.gbnf_to_lark(text)
    except Exception as error:  # the converter raises no narrower class
        raise RequestError(f"grammar is not valid GBNF: {error}", "grammar") from None
    # The lexer never backs up, so in `word "ing"` the word would not end. With no recursion, all can be one terminal.
    names = re.findall(r"\b[a-z]\w*", re.sub(r'"(\\.|[^"\\])*"|//.*|/(\\.|[^/\\])*/|%.*', "", lark))
    return re.sub("^start:", "start: _WHOLE\n_WHOLE:", lark, flags=re.MULTILINE) if names == ["start"] else lark


def _cause(error: str, field: str) -> str:
    """llguidance's message, without the source lines that it quotes, or places in Lark that the caller never saw."""
    if error.startswith("NoExtensionBias"):
        return "no text can match it from here"
    error = error.partition("<backtrace>")[0]
    lines = (line.strip() for line in error.splitlines() if not re.match(r"\s*(\d* \||\^+$|<non-verbose/>)", line))
    cause = " ".join(filter(None, lines))
    cause = cause if field == "grammar" else re.sub(r"^at \d+\(\d+\): ", "", cause)
    return cause if len(cause) < 500 else f"{cause[:250]} ... {cause[-250:]}"
