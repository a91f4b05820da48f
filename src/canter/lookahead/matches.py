"""Guesses from the text itself: what followed the last place where its present ending also stood."""

from array import array
from typing import NamedTuple

ORDERS = (3, 2, 1)  # lengths of the endings that are indexed
LONGEST = 32  # beyond which a match is no surer


class SuffixMatch(NamedTuple):
    """The text ends as it did before `position`, for `length` tokens. A length of 0 is no match."""

    position: int = 0
    length: int = 0


class Matches:
    """An index of one growing text."""

    def __init__(self, tokens: "array[int]") -> None:
        self.tokens = tokens
        self._latest: dict[tuple[int, ...], int] = {}
        for order in ORDERS:
            endings = zip(*(tokens[start:-1] for start in range(order)), strict=False)
            self._latest.update(zip(endings, range(order, len(tokens)), strict=False))

    def add(self, ending: tuple[int, ...], position: int) -> None:
        """The token at `position` has come, after `ending`."""
        for order in ORDERS:
            self._latest[ending[-order:]] = position

    def following(self, match: SuffixMatch, ending: tuple[int, ...]) -> SuffixMatch:
        """The best match for `ending`, given the one from before its last token."""
        position, length = match
        length = length + 1 if length and self.tokens[position] == ending[-1] and position + 1 < len(self.tokens) else 0
        for order in ORDERS:
            if order <= length:
                break
            if (found := self._latest.get(ending[-order:])) is not None:
                return SuffixMatch(found, order)
        return SuffixMatch(position + 1, min(length, LONGEST))
