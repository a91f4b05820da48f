"""From what a request asks of its answer to a compiled grammar."""

import hashlib
import pickle
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging import getLogger
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from canter.decoding.constraints import Constraint
from canter.decoding.grammar import sources
from canter.decoding.grammar.cache import Compiled, GrammarCache
from canter.decoding.grammar.limits import OverLimit, check_cost, serialized
from canter.decoding.grammar.matcher import Grammar, check, new_matcher
from canter.decoding.grammar.sets import Sets, has_sets, unmarked
from canter.decoding.grammar.shared import Room, SharedGrammar
from canter.decoding.grammar.vocabulary import TokenIndex
from canter.errors import RequestError, UnsupportedError
from canter.text.answer import AnswerFormat, ToolUse
from canter.text.rules import check_size
from canter.text.schema import outline, unenforced
from canter.text.spellings import Spellings
from canter.text.tools.function import Function

_MAX_WARNING = 1_000  # characters
_log = getLogger(__package__)


class Grammars:
    """Compiles grammars for one model. Safe to call from many threads."""

    def __init__(self, spellings: Spellings, logits: int, end_tokens: Collection[int]) -> None:
        self._spellings = spellings
        self._logits = logits
        self._end_tokens = end_tokens
        self._cache = GrammarCache()
        self._lock = threading.RLock()
        self._vocabulary: TokenIndex | None = None
        self._tokenizer: LLTokenizer | None = None

    def prepare(self) -> None:
        """Index the vocabulary now, and not during the first constrained request."""
        if self._end_tokens:
            self._indexed()

    def vocabulary(self) -> TokenIndex:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = TokenIndex(self._spellings, self._logits, self._end_tokens)
            return self._vocabulary

    def compile(self, answer_format: AnswerFormat, field: str | None, value: Any, salt: bytes = b"") -> Constraint:
        """The start of a whole answer's grammar. It is shared, so only its copies may be advanced.

        `field` names the option, if any, whose `value` constrains the answer's text. Only requests with one `salt`
        share a grammar, or the time to the first token would tell what another had asked for.
        """
        # Without what no grammar depends on, so that more requests find theirs in the cache.
        answer_format = replace(answer_format, stops=(), opens_turn=False)
        if field is not None:
            value = sources.plain(field, value)
            # First by itself, so that its faults are blamed on it, and so that one which nothing matches is found.
            alone = self._cached(None, field, value, salt)
            if answer_format.is_text:
                return alone
        return self._cached(answer_format, field, value, salt)

    def _cached(self, answer_format: AnswerFormat | None, field: str | None, value: Any, salt: bytes) -> Constraint:
        with _blaming(_blamed(answer_format, field)):
            key = hashlib.sha256(pickle.dumps((answer_format, field, value, salt))).digest()  # far faster than JSON
        if answer_format and answer_format.tools:
            return self._cache.get(key, lambda: self._with_tools(answer_format, field, value))
        return self._cache.get(key, lambda: self._compiled(answer_format, field, value))

    def _with_tools(self, answer_format: AnswerFormat, field: str | None, value: Any) -> Compiled:
        """A tool that is not strict never fails a request. What cannot be enforced of it is logged, and left out."""
        tools = answer_format.tools
        assert tools is not None
        lenient = [function for function in tools.functions.values() if not function.strict]
        faults: dict[str, str] = {}
        try:
            compiled = self._compiled(answer_format, field, value)
        except RequestError as error:
            faults = self._faults(AnswerFormat(channels=answer_format.channels), tools, lenient, error)
            if not faults:
                raise
            loosened = {name: _outlined(tools.functions[name]) for name in faults}
            tools = replace(tools, functions={**tools.functions, **loosened})
            compiled = self._compiled(replace(answer_format, tools=tools), field, value)
        for function in lenient:
            if function.name in faults:
                _warn(f"{function.name}: all but the names and types of its arguments, since {faults[function.name]}")
            elif rules := unenforced(function.parameters):
                _warn(f"{function.name}: {'; '.join(rule.removesuffix(',') for rule in rules)}")
        return compiled

    def _faults(
        self, bare: AnswerFormat, tools: ToolUse, suspects: list[Function], error: RequestError
    ) -> dict[str, str]:
        """The cause for each tool that fails by itself, or else the same cause for all."""
        faults = {}
        for function in () if isinstance(error.__cause__, OverLimit) else suspects:
            try:
                self._compiled(replace(bare, tools=replace(tools, functions={function.name: function})), None, None)
            except RequestError as own:
                if isinstance(own.__cause__, OverLimit):
                    return {function.name: str(own) for function in suspects}
                faults[function.name] = str(own)
        return faults or {function.name: str(error) for function in suspects}

    def _compiled(self, answer_format: AnswerFormat | None, field: str | None, value: Any) -> Compiled:
        blamed = _blamed(answer_format, field)
        tokenizer = self._indexed()
        with _blaming(blamed):
            marked = [answer_format.grammar("@part1" if field else "")] if answer_format else []
            marked += [sources.lark(field, value, self.vocabulary())] if field else []
            size = sum(map(len, marked))
            check_size(size)
            parts = [unmarked(part) for part in marked]
            check_cost(parts)
        is_gbnf = field == "grammar" and sources.is_gbnf(value)
        warnings: list[str] = []

        def compile(room: Room) -> Constraint:
            matcher = new_matcher(tokenizer, serialized(parts), room, is_gbnf)
            grammar = Grammar(matcher, self._end_tokens, blamed)
            grammar.copy().mask()  # so that a grammar which nothing can match fails before it is queued
            warnings[:] = matcher.get_grammar_warnings()
            if not any(map(has_sets, marked)):
                return grammar
            scout = new_matcher(LLTokenizer("byte"), serialized(marked), room, is_gbnf)
            check(scout, blamed)
            sets = Sets(grammar, scout, self.vocabulary())
            sets.prepare()
            return sets

        start = SharedGrammar.start(compile)
        for warning in warnings:
            _warn(warning)
        return Compiled(start, size)

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                if not self._end_tokens:
                    raise UnsupportedError("this model has no end-of-text token, which a constrained answer needs")
                self._tokenizer = LLTokenizer(TokenizerWrapper(self.vocabulary()), eos_token=sorted(self._end_tokens))
            return self._tokenizer


def _blamed(answer_format: AnswerFormat | None, field: str | None) -> str:
    return "tools" if field is None or (answer_format and answer_format.tools) else field


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError, AttributeError, pickle.PicklingError) as error:
        # The last two are how pickle refuses a caller's value that is not plain data.
        raise RequestError(f"{field} is not valid: {error}", field) from error


def _outlined(function: Function) -> Function:
    return replace(function, parameters=outline(function.parameters))


def _warn(rule: str) -> None:
    """The caller wrote some of this, and the log may be a terminal."""
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in rule[:_MAX_WARNING])
    _log.warning("tools: not enforced: %s", text)
