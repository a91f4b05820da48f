"""`uniqueItems`, which no grammar can enforce: a constraint that watches the items as they are written.

It knows nothing of schemas or call formats. It follows the answer with a second matcher, the scout, which reads bytes.
In the scout's grammar a set may also begin with `SET_MARK`, so at each `[` the scout can say whether a set begins.
A token is ruled out if it ends an item that came before, or if the scout can go on from it only to such an item.
"""

import json
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from llguidance import LLMatcher

from canter.decoding.grammar.matcher import Grammar, check
from canter.decoding.grammar.vocabulary import TokenIndex
from canter.errors import RequestError
from canter.text.schema.keywords import identity
from canter.text.schema.narrowing import SET_MARK

_MARK_IN_SOURCE = json.dumps({"const": SET_MARK})
_MARK = json.dumps(SET_MARK, ensure_ascii=False).encode()
_MISSPELLED_MARK = _MARK.replace(b":", b"?")  # only free text allows this too
# The tokens that could end an item, by where they begin.
_IN_STRING, _IN_SET, _OUTSIDE = rb'"', rb'[",\]}]', rb"\[[^\]]+,"
# A number's value may be settled before it ends: no digit changes 0e1 or 1e999, and with a maximum of 1, "1." is 1.
_AWAITS_DIGIT = re.compile(rb" -?[0-9.]+(\.|[eE][+-]?)")
_EXPONENT = re.compile(rb" -?[0-9.]+[eE][+-]?[0-9]*")
_OF_EXPONENT, _POINT_OR_EXPONENT = rb"\A[0-9+-]+\Z", rb"\A[0-9.]*[.eE][0-9+-]*\Z"
_UNFINISHED = object()


def has_sets(source: str) -> bool:
    return _MARK_IN_SOURCE in source


def unmarked(source: str) -> str:
    return source.replace(_MARK_IN_SOURCE, "false")


class _Level(NamedTuple):
    """An open array or object."""

    start: int  # of its current item in the text, at the space before it
    seen: frozenset[Hashable] | None = None  # the values so far, if it is a set
    spellings: tuple[bytes, ...] = ()  # the same, as they were written


class _Place(NamedTuple):
    """How far the JSON has got, from the `[` of the outermost set that is open."""

    text: bytes = b""
    levels: tuple[_Level, ...] = ()
    quoted: bool = False
    escaped: bool = False

    def items(self) -> Iterator[tuple[_Level, bytes]]:
        """Each open set, with its current item so far."""
        return ((level, self.text[level.start :]) for level in self.levels if level.seen is not None)

    def repeats(self) -> bool:
        """Whether an item would be a repeat if it ended here."""
        return not self.quoted and any(_value(item) in (level.seen or ()) for level, item in self.items())

    def may_repeat(self) -> bool:
        begun = (spelling.startswith(item) for level, item in self.items() for spelling in level.spellings)
        return any(begun) or self.repeats() or any(_AWAITS_DIGIT.fullmatch(item) for _, item in self.items())

    def in_exponent(self) -> bool:
        return any(_EXPONENT.fullmatch(item) for _, item in self.items())


class Sets:
    """A grammar whose sets hold no item twice."""

    def __init__(self, grammar: Grammar, scout: LLMatcher, vocabulary: TokenIndex, place: _Place | None = None) -> None:
        self._grammar, self._scout, self._vocabulary = grammar, scout, vocabulary
        self._place = place or _Place()

    def prepare(self) -> None:
        """Index the vocabulary now, and not in mid-answer."""
        for pattern in (_IN_STRING, _IN_SET, _OUTSIDE, _OF_EXPONENT, _POINT_OR_EXPONENT):
            self._vocabulary.matching(pattern)
        _ = self._vocabulary.by_piece, self._vocabulary.longest

    def copy(self) -> "Sets":
        return Sets(self._grammar.copy(), self._scout.deep_copy(), self._vocabulary, self._place)

    def mask(self) -> bytes:
        mask = bytearray(self._grammar.mask())
        # Whether a set can have one more item does not depend on which of its values the last one took.
        outlooks: dict[Hashable, bool] = {}
        for token in self._suspects():
            if mask[token // 8] >> token % 8 & 1 and not self._allows(self._vocabulary.tokens[token], outlooks):
                mask[token // 8] ^= 1 << token % 8
        if mask.count(0) == len(mask):
            field = self._grammar.field
            raise RequestError(f"{field} cannot be enforced: uniqueItems leaves no value for an item", field)
        return bytes(mask)

    def advance(self, token: int) -> None:
        self._grammar.advance(token)
        if piece := b"" if token in self._vocabulary.end_tokens else self._vocabulary.spellings[token]:
            place = _read(self._place, piece, self._scout)
            if place is None:
                raise RequestError(
                    f"{self._grammar.field} has uniqueItems, and an item came twice", self._grammar.field
                )
            self._place = place
            self._scout.consume_tokens(list(piece))
            check(self._scout, self._grammar.field)

    def forced(self) -> list[int]:
        return self._grammar.forced()

    def complete(self) -> bool:
        return self._grammar.complete()

    def _suspects(self) -> set[int]:
        """The tokens that could end an item, or that go on as an earlier one did."""
        place, vocabulary = self._place, self._vocabulary
        suspects = set(vocabulary.matching(_IN_STRING if place.quoted else _IN_SET if place.levels else _OUTSIDE))
        if place.levels and not place.quoted:
            suspects.update(vocabulary.matching(_OF_EXPONENT if place.in_exponent() else _POINT_OR_EXPONENT))
        for level, item in place.items():
            for spelling in level.spellings:
                if spelling.startswith(item):
                    rest = spelling[len(item) :][: vocabulary.longest]
                    for length in range(1, len(rest) + 1):
                        suspects.update(vocabulary.by_piece.get(rest[:length], ()))
        return suspects

    def _allows(self, piece: bytes, outlooks: dict[Hashable, bool]) -> bool:
        place = _read(self._place, piece, self._scout)
        if place is None or not place.may_repeat():
            return place is not None
        key = tuple((len(level.seen or ()), item) for level, item in place.items()) if _between_items(place) else piece
        if key not in outlooks:
            outlooks[key] = _can_differ(place, self._scout, piece)
        return outlooks[key]


def _between_items(place: _Place) -> bool:
    return place.text.endswith(b",") and not place.quoted


def _can_differ(place: _Place, scout: LLMatcher, piece: bytes) -> bool:
    """Whether, after this piece, the grammar has a way on that parts from every earlier item."""
    pending = [(place, scout, piece)]
    while pending:
        place, scout, piece = pending.pop()
        scout = scout.deep_copy()
        scout.consume_tokens(list(piece))
        mask = int.from_bytes(scout.compute_bitmask(), "little")
        for piece in (bytes([byte]) for byte in range(255) if mask >> byte & 1):
            after = _read(place, piece, scout)
            if after is None or (place.repeats() and after.repeats()):  # 1.5 is also 1.50, and so on
                continue
            if not after.may_repeat():
                return True
            pending.append((after, scout, piece))
    return False


def _read(place: _Place, piece: bytes, scout: LLMatcher) -> _Place | None:
    """The place after this piece, which the scout has not yet taken. None if it ends an item that came before."""
    text, levels, quoted, escaped = place
    for end in range(1, len(piece) + 1):
        byte = piece[end - 1 : end]
        if quoted:
            text += byte
            quoted, escaped = escaped or byte != b'"', not escaped and byte == b"\\"
        elif byte == b"[" and _begins_set(scout, piece[:end]):
            text += b"[ "  # as the later items have a space before them
            levels += (_Level(len(text) - 1, frozenset([identity(SET_MARK)]), (b" " + _MARK,)),)
        elif levels:
            level = levels[-1]
            if byte in b",]" and level.seen is not None:
                item = text[level.start :]
                if (value := _value(item)) in level.seen:
                    return None
                spellings = {item, b" 0", b" -0"} if value == 0 else {item}
                level = _Level(len(text) + 1, level.seen | {value}, (*level.spellings, *spellings))
            text += byte
            levels = levels[:-1] if byte in b"]}" else (*levels[:-1], level)
            if byte in b"[{":
                levels += (_Level(len(text)),)
            quoted = byte == b'"'
    return _Place(text, levels, quoted, escaped) if levels else _Place()


def _begins_set(scout: LLMatcher, piece: bytes) -> bool:
    def allows(text: bytes) -> bool:
        return scout.validate_tokens(list(text)) == len(text)

    return allows(piece + _MARK) and not allows(piece + _MISSPELLED_MARK)


def _value(item: bytes) -> Hashable:
    try:
        return identity(json.loads(item))
    except (ValueError, RecursionError):
        return _UNFINISHED
