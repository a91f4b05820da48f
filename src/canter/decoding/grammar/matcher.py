"""llguidance's matcher, as a constraint."""

import re
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from canter.decoding.grammar.limits import MAX_STACK_MEGABYTES
from canter.decoding.grammar.shared import Room
from canter.errors import RequestError

# GBNF may need terminals of one character, and then the parser works for each byte of the whole vocabulary.
_GBNF_LIMITS: dict[str, Any] = {"step_max_items": 20_000_000, "max_items_in_row": 50_000}
_stack_size_lock = threading.Lock()  # the size is a setting of the whole process


class Grammar:
    """Where one answer stands in its grammar: the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int], field: str) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        self.field = field

    def copy(self) -> "Grammar":
        """Guesses are never rolled back instead: llguidance's cached mask outlives a rollback, and is then wrong."""
        return Grammar(self._matcher.deep_copy(), self._end_tokens, self.field)

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        check(self._matcher, self.field)
        return mask

    def advance(self, token: int) -> None:
        if token in self._end_tokens:
            if not self._matcher.is_accepting():
                raise RequestError(f"{self.field} asks for text that this model's tokens cannot spell", self.field)
        elif not self._matcher.consume_token(token):
            check(self._matcher, self.field)

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()


def new_matcher(tokenizer: LLTokenizer, source: str, room: Room, is_gbnf: bool = False) -> LLMatcher:
    """Compiled on a thread whose stack is deep enough for this source.

    llguidance recurses through rules and `$ref`s, and overflowing its stack kills the process. A level takes up to
    4 KB, and under 1 KB for each character of its source.
    """
    megabytes = min(4 + len(source) // 1024, MAX_STACK_MEGABYTES)
    items = _GBNF_LIMITS if is_gbnf else {}
    limits = LLParserLimits(max_lexer_states=room.states, step_lexer_fuel=room.fuel, verbose_errors=False, **items)
    with ThreadPoolExecutor(1, "canter-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(megabytes << 20)
            try:
                matcher = thread.submit(LLMatcher, tokenizer, source, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def check(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        raise RequestError(f"{field} cannot be enforced: {_cause(matcher.get_error(), field)}", field)


def _cause(error: str, field: str) -> str:
    """llguidance's message, without the source lines that it quotes, or places in Lark that the caller never saw."""
    if error.startswith("NoExtensionBias"):
        return "no text can match it from here"
    lines = error.partition("<backtrace>")[0].splitlines()
    own_words = [line.strip() for line in lines if not re.match(r"\s*(\d* \||\^+$|<non-verbose/>)", line)]
    cause = " ".join(filter(None, own_words))
    if field != "grammar":
        cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
    return cause if len(cause) < 500 else f"{cause[:250]} ... {cause[-250:]}"
