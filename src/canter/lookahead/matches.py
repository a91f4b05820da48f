"""Guesses from the text itself: what followed the last place where its present ending also stood."""

from array import array
from typing import NamedTuple

ORDERS = (3, 2, 1)  # lengths of the endings that are indexed
LONGEST = 32  # beyond which a match is no surer
COPYING = 8  # the length from which a match is taken for a copy
NEARBY = 32  # tokens after the bookmark


class SuffixMatch(NamedTuple):
    """The text ends as it did before `position`, for `length` tokens. A length of 0 is no match."""

    position: int = 0
    length: int = 0
    bookmark: int = 0  # where the answer last left off copying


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
        position, length, bookmark = match
        if length >= COPYING:
            bookmark = position
        length = length + 1 if length and self.tokens[position] == ending[-1] and position + 1 < len(self.tokens) else 0
        for order in ORDERS:
            if order <= length:
                break
            if (found := self._latest.get(ending[-order:])) is not None:
                return SuffixMatch(self._just_after(bookmark, ending[-order:]) or found, order, bookmark)
        return SuffixMatch(position + 1, min(length, LONGEST), bookmark)

    def _just_after(self, bookmark: int, ending: tuple[int, ...]) -> int | None:
        """An edit leaves the text that it copies for a few tokens, and comes back to about where it was."""
        nearby = self.tokens[bookmark : min(bookmark + NEARBY, len(self.tokens) - 1)] if bookmark else ()
        if ending[-1] in nearby:
            for position, token in enumerate(nearby, bookmark + 1):
                if token == ending[-1] and tuple(self.tokens[position - len(ending) : position]) == ending:
                    return position
        return None
