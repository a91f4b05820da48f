"""One compiled grammar for many answers, none of which can change another's outcome.

All copies of an llguidance matcher share a lexer, which remembers the states that any of them has needed. Once it has
too many, or one mask takes too much work, it fails for them all. Whether that happens depends on guesses and on other
answers, so it must decide nothing. The grammar is compiled again, and each answer finds its place in the new one. An
answer fails only if a lexer of its own, with nothing in it and far more room, cannot make its next mask either.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from canter.decoding.constraints import Constraint
from canter.errors import RequestError


class Room(NamedTuple):
    """A lexer's limits."""

    states: int  # of up to a kilobyte each
    fuel: int  # for one mask; 15,000 last about a millisecond


USUAL = Room(states=50_000, fuel=600_000)
GENEROUS = Room(states=250_000, fuel=6_000_000)

T = TypeVar("T")
_Trail: TypeAlias = "tuple[int, _Trail] | None"  # the last token, and the trail before it


class _Source:
    def __init__(self, compile: Callable[[Room], Constraint]) -> None:
        self.compile = compile
        self.start = compile(USUAL)
        self.lock = threading.Lock()  # llguidance has one too, but waits for it with the GIL held

    def is_spent(self) -> bool:
        try:
            self.start.copy().mask()
        except RequestError:
            return True
        return False


class SharedGrammar:
    """Where one answer stands."""

    def __init__(self, source: _Source, origin: Constraint | None, place: Constraint, trail: _Trail) -> None:
        """`place` is where the tokens of `trail` lead from `origin`, a start that the source has had."""
        self._source, self._origin, self._place, self._trail = source, origin, place, trail

    @staticmethod
    def start(compile: Callable[[Room], Constraint]) -> "SharedGrammar":
        source = _Source(compile)
        return SharedGrammar(source, source.start, source.start.copy(), None)

    def copy(self) -> "SharedGrammar":
        with self._source.lock:
            return SharedGrammar(self._source, self._origin, self._place.copy(), self._trail)

    def mask(self) -> bytes | None:
        return self._attempt(lambda place: place.mask())

    def advance(self, token: int) -> None:
        self._attempt(lambda place: place.advance(token))
        self._trail = token, self._trail

    def forced(self) -> Sequence[int]:
        with self._source.lock:
            return self._place.forced() if self._origin is self._source.start else ()

    def complete(self) -> bool:
        return self._place.complete()

    def _attempt(self, work: Callable[[Constraint], T]) -> T:
        source = self._source
        with source.lock:
            for _ in ("as it is", "afresh"):
                try:
                    if self._origin is not source.start:
                        self._place, self._origin = self._replayed(source.start), source.start
                    return work(self._place)
                except RequestError:
                    if not source.is_spent():
                        raise
                    source.start = source.compile(USUAL)
            self._place, self._origin = self._replayed(source.compile(GENEROUS)), None
            return work(self._place)

    def _replayed(self, start: Constraint) -> Constraint:
        tokens, trail = [], self._trail
        while trail:
            token, trail = trail
            tokens.append(token)
        place = start.copy()
        for token in reversed(tokens):
            place.advance(token)
        return place
