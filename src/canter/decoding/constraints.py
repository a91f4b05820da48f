"""What the engine asks of a grammar, and where one sequence stands in it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from canter.decoding.job import Ending
from canter.errors import RequestError
from canter.graph.batch import Tree


class Constraint(Protocol):
    """A place in a grammar. Any thread may call, and any call may be slow."""

    def mask(self) -> bytes | None:
        """A bit for each token, low bit first, set where it may come. Missing bits are clear, and `None` allows all."""

    def advance(self, token: int) -> None:
        """Take a token that the mask allows. A grammar that can go no further raises a `RequestError`."""

    def copy(self) -> "Constraint":
        """One that goes on from here by itself."""

    def forced(self) -> Sequence[int]:
        """The tokens that spell the text which must come next, if any. They serve only as guesses."""

    def complete(self) -> bool:
        """Whether nothing but the end of text can follow."""


class Guesses(NamedTuple):
    """A tree that a constraint allows, with the place after each guess and the mask there."""

    tree: Tree = Tree()
    places: Sequence[Constraint] = ()
    masks: Sequence[bytes | None] = ()


class Cursor:
    """`settle` and `prune` do all the grammar's work, on any thread. Nothing else waits for the grammar."""

    def __init__(self, start: Constraint) -> None:
        self.ready = False  # `mask` and `forced` are those of the sequence's next token
        self.mask: bytes | None = None
        self.forced: Sequence[int] = ()
        self.ending: Ending | Exception | None = None
        self.busy = False  # work is queued or in progress
        self.slow = False  # the last work was
        self._place = start
        self._token: int | None = None  # which has come, and has yet to be shown to the constraint

    def take(self, token: int, ending: Ending | None, after: Constraint | None) -> None:
        """The step's last token came, after the guess that led to `after` if there was one."""
        self.ready, self._token, self.ending = False, token, ending
        self._place = after or self._place

    def settle(self) -> None:
        """Find the mask of the next token, or else the answer's `ending`."""
        try:
            if self._token is None:
                self._place = self._place.copy()  # the start is shared
            else:
                self._place.advance(self._token)  # an end token too, which it refuses if the answer is unfinished
                self.ending = "stop" if self._place.complete() else self.ending
            if not self.ending:
                self.mask, self.forced = self._place.mask(), self._place.forced()
        except Exception as error:  # which is no other sequence's concern
            self.ending = error

    def prune(self, tree: Tree, deadline: float) -> Guesses:
        """Without the guesses that the grammar forbids or ends at, and those that there is no time for."""
        tokens: list[int] = []
        parents: list[int] = []
        places: list[Constraint] = []
        masks: list[bytes | None] = []
        kept = {-1: (-1, self._place, self.mask)}  # by a guess's index in `tree`: its new index, its place and its mask
        for index, (token, parent) in enumerate(zip(*tree, strict=True)):
            if parent not in kept or time.perf_counter() > deadline:
                continue
            new_parent, place, mask = kept[parent]
            if not allows(mask, token):
                continue
            with suppress(RequestError):  # a dead end is the answer's concern only if the answer goes there
                place = place.copy()
                place.advance(token)
                if not place.complete():
                    masks.append(place.mask())
                    kept[index] = len(tokens), place, masks[-1]
                    tokens.append(token)
                    parents.append(new_parent)
                    places.append(place)
        return Guesses(Tree(tokens, parents), places, masks)


def allows(mask: bytes | None, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return mask is None or (byte < len(mask) and bool(mask[byte] >> bit & 1))
