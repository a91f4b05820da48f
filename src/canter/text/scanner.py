"""Reading text that arrives in pieces.

A reader is a generator that yields whenever it needs more text, so it is written as if the text were all there, and
cannot tell where the pieces were cut. It goes back only over what it has just looked ahead at, which keeps its time
linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], None]

_SPACES = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what its reader expects."""


class Markers:
    """Strings to watch for. Of several, the one that is completed first wins."""

    def __init__(self, *markers: str) -> None:
        self._markers = markers
        self._longest = max(map(len, markers), default=0)
        self._whole = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._initial = re.compile("|".join({re.escape(marker[0]) for marker in markers}) or "(?!)")

    def find(self, text: str, start: int = 0) -> tuple[int, str | None]:
        """Where a marker starts, and which. With none, where the tail starts that might still become one."""
        if not self._initial.search(text, start):
            return len(text), None
        if leftmost := self._whole.search(text, start):
            inside = ((text.find(marker, *leftmost.span()), marker) for marker in self._markers)
            return min((at + len(marker), at, marker) for at, marker in inside if at >= 0)[1:]
        for initial in self._initial.finditer(text, max(start, len(text) - self._longest + 1)):
            tail = text[initial.start() :]
            if any(marker.startswith(tail) for marker in self._markers):
                return initial.start(), None
        return len(text), None


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # a limit ended the text, so its writer may have had more to say
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def mark(self) -> int:
        """This place in the text, for `since` and `rewind`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def ahead(self, reader: Reading[_T]) -> Reading[_T]:
        """What a reader finds, with its text left unread."""
        mark = self.mark()
        found = yield from reader
        self.rewind(mark)
        return found

    def rest(self) -> str:
        """Read all that has arrived."""
        return self._take(len(self._text))

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        if not (yield from self.peek()):
            raise Malformed
        return self._take(self._at + 1)

    def accept(self, literal: str) -> Reading[bool]:
        """Read `literal` if it comes next."""
        while not self._text.startswith(literal, self._at):
            if self.ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        self._take(self._at + len(literal))
        return True

    def follows(self, *literals: str) -> Reading[bool]:
        """Read white space and one of `literals`, if that comes next."""
        mark = self.mark()
        yield from self.spaces()
        for literal in literals:
            if (yield from self.accept(literal)):
                return True
        self.rewind(mark)
        return False

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.follows(literal)):
            raise Malformed

    def comes(self, *literals: str) -> Reading[bool]:
        """Whether one of `literals` follows. Nothing is read."""
        return self.ahead(self.follows(*literals))

    def ends(self, *within: str) -> Reading[bool]:
        """Read to the end, if all that is left is white space, and perhaps the start of one of `within`."""
        mark = self.mark()
        yield from self.spaces()
        while self._is_start_of(within):
            if self.ended:
                self.rest()
                return True
            yield
        self.rewind(mark)
        return False

    def spaces(self) -> Reading[str]:
        return self.word(_SPACES)

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Read all that `characters` matches. It has the form `[class]*`."""
        while True:
            if (match := characters.match(self._text, self._at)) and match.end() > self._at:
                sink(self._take(match.end()))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def until(self, markers: Markers, sink: Sink) -> Reading[str | None]:
        """Read up to a marker, and return it unread. Without one, only an unfinished marker at the end stays unread."""
        while True:
            end, marker = markers.find(self._text, self._at)
            if end > self._at:
                sink(self._take(end))
            if marker or self.ended:
                return marker
            yield

    def _is_start_of(self, literals: Sequence[str]) -> bool:
        left = len(self._text) - self._at
        return not left or any(left < len(each) and each.startswith(self._text[self._at :]) for each in literals)

    def _take(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        if text:
            self._taken.append(text)
        return text
