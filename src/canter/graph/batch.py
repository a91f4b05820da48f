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


class Slot(NamedTuple):
    """A recurrent state: what slot `id` holds, and then the `updates` of some guesses, in order.

    A guess leaves only an update, which is far smaller than a slot. The next row that writes a slot takes them in.
    """

    id: int
    updates: tuple[int, ...] = ()

    def then(self, guess: "Slot") -> "Slot":
        """With the update that a guess wrote."""
        return Slot(self.id, self.updates + guess.updates[-1:])


_STATELESS: tuple[int, ...] = 0, 0, 0, 0, -1  # a row's fields of recurrent state, in a model that has none


class Segment(NamedTuple):
    """One sequence's rows: the trunk, then the guesses. Row i keeps its keys at place `start + i` of `pages`."""

    start: int  # the trunk's first position
    trunk: Sequence[int]
    tree: Tree
    wanted: int  # how many of the trunk's last rows need logits; every guess does
    pages: tuple[Pages, ...]  # for each window of the model's `StateLayout`
    # The recurrent state before the trunk and after each row; or none. A row writes its last update, or else its slot.
    slots: Sequence[Slot]
    long: bool = False  # the sequence is past the `StateLayout`'s `short_length`
    adapter: int = 0  # its adapter's number, or 0 for none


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
    updates_start: int  # where the updates that follow that slot are listed
    updates_stop: int
    target: int  # the slot that it writes, which may be the same
    update: int  # or the update that it writes in place of that; otherwise −1
    tables: int  # where its segment's page tables are listed
    long: int  # 1 if its segment is


def oldest_page(position: int, window: int | None) -> int:
    """The first page that a token at `position` sees."""
    return max(position - window + 1, 0) // PAGE if window else 0


def rows_of(segment: Segment, first: int, tables: int, updates: list[int]) -> Iterator[tuple[int, ...]]:
    """The fields of each `Row` of a segment that begins at row `first`. It lists in `updates` those that they read."""
    start, trunk, (guesses, parents), _, _, slots, long, _ = segment
    length, trunk_end = len(trunk), start + len(trunk)
    stop = first + length + len(guesses)
    state = _STATELESS
    for index, token in enumerate(trunk):
        if slots:
            state = _state_fields(slots[index], slots[index + 1], updates)
        position = place = start + index
        yield token, position, place, trunk_end, stop, stop, *state, tables, long

    # After each guess, which has the updates of its ancestors and of no other guess.
    states = {-1: slots[length]} if slots else {}
    positions: list[int] = []
    for index, parent in enumerate(parents):
        positions.append(trunk_end if parent < 0 else positions[parent] + 1)
        after = index + 1
        while after < len(parents) and parents[after] >= index:
            after += 1
        if slots:
            states[index] = states[parent].then(slots[length + index + 1])
            state = _state_fields(states[parent], states[index], updates)
        place, end = trunk_end + index, first + length + after
        yield guesses[index], positions[index], place, trunk_end, end, stop, *state, tables, long


def _state_fields(before: Slot, after: Slot, updates: list[int]) -> tuple[int, ...]:
    listed = len(updates)
    updates.extend(before.updates)
    return before.id, listed, len(updates), after.id, after.updates[-1] if after.updates else -1
