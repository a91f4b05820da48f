"""One step's work. Each sequence brings a trunk of certain tokens and a tree of guesses, packed without padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

MAX_ROWS = 256  # a native call cannot be interrupted, so a step is bounded, by default to this
PAGE = 32  # tokens in a page of keys and values


class Tree(NamedTuple):
    """Guesses in depth-first order. A parent is the index of a guess, or −1 for the trunk's last token."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()


class Pages(NamedTuple):
    """Where a sequence's keys are kept, from its page `first` on: those before have left the sliding window."""

    first: int
    ids: tuple[int, ...]


class Segment(NamedTuple):
    """One sequence's rows: the trunk, then the guesses. Row i keeps its keys at place `start + i` of `pages`."""

    start: int  # the trunk's first position
    trunk: Sequence[int]
    tree: Tree
    wanted: int  # how many of the trunk's last rows need logits; every guess does
    pages: tuple[Pages, ...]  # for each window of the model's `StateLayout`
    slots: Sequence[int]  # the recurrent state before the trunk, then where each row leaves its own; or none
    long: bool = False  # the sequence is past the `StateLayout`'s `short_length`


class Move(NamedTuple):
    """An accepted guess's keys and values, from where it put them to where its position belongs."""

    source_page: int
    source: int
    target_page: int
    target: int


class Row(NamedTuple):
    """A row as kernels see it."""

    token: int
    position: int
    place: int  # where its keys are kept: its position, unless it is a guess off the first branch
    trunk_end: int  # the place of its segment's first guess
    end: int  # it is visible to the rows from itself up to this one
    stop: int  # the row after its segment
    source: int  # the slot of recurrent state that it reads
    target: int  # and the one that it writes, which may be the same
    tables: int  # where its segment's page tables are listed
    long: int  # 1 if its segment is


def oldest_page(position: int, window: int | None) -> int:
    """The first page that a token at `position` sees."""
    return max(position - window + 1, 0) // PAGE if window else 0


def rows_of(segment: Segment, first: int, tables: int) -> Iterator[tuple[int, ...]]:
    """The fields of each `Row` of a segment that begins at row `first`."""
    start, trunk, (guesses, parents), _, _, slots, long = segment
    length, trunk_end = len(trunk), start + len(trunk)
    stop = first + length + len(guesses)
    slots = slots or [0] * (stop - first + 1)
    for index, token in enumerate(trunk):
        position = place = start + index
        yield token, position, place, trunk_end, stop, stop, slots[index], slots[index + 1], tables, long

    positions: list[int] = []
    for index, parent in enumerate(parents):
        positions.append(trunk_end if parent < 0 else positions[parent] + 1)
        after = index + 1
        while after < len(parents) and parents[after] >= index:
            after += 1
        source, target = slots[length + parent + 1], slots[length + index + 1]
        place, end = trunk_end + index, first + length + after
        yield guesses[index], positions[index], place, trunk_end, end, stop, source, target, tables, long
