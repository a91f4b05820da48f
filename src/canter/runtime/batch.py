"""A step's segments in the device's memory."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from canter.compiler.memory import record_format
from canter.devices.device import Device
from canter.graph.adapters import AdaptDown, terms_of
from canter.graph.batch import MAX_ROWS, PAGE, Pages, Row, Segment, Slot, rows_of
from canter.graph.graph import Graph
from canter.graph.ops import Attention, Recurrent
from canter.runtime.state import State

_ROW = struct.Struct(record_format(Row))
_COUNTS = struct.Struct("qq48x")  # of all rows and of the wanted ones, alone in a cache line
_MOST_UPDATES = 2 * MAX_ROWS  # that a row reads: those of the state after its trunk, and its ancestors'


class _Tables(NamedTuple):
    """One sequence's page tables, checked and written."""

    pages: Sequence[Pages]
    entry: int  # where they are listed, in words
    least_start: int  # an earlier position would see pages that they have left behind
    places: float  # how far they reach


class Batch:
    """Kernels trust what they find at these addresses, so `write` checks all that it is given.

    A sequence's page tables stay in place for as long as its segments bring the same `pages` object.
    """

    def __init__(self, state: State, graph: Graph, device: Device, *, tokens: int, context: int, max_rows: int) -> None:
        """Ids run up to `tokens`, and positions up to `context`. The graph may use only a part of the state."""
        self.max_rows, self._tokens, self._context = max_rows, tokens, context
        layout, ops = state.layout, [tensor.op for tensor in graph.tensors]
        self._windows, (*self._page_counts, slot_count, self._update_count) = layout.windows, state.capacities
        self._read_windows = {op.window for op in ops if isinstance(op, Attention)}
        self._slot_count = slot_count if any(isinstance(op, Recurrent) for op in ops) else 0
        longest = sum((min(window or context, context) + 2 * max_rows) // PAGE + 3 for window in layout.windows)
        self._table_words = max_rows * longest
        self._written: dict[int, _Tables] = {}  # by the identity of their `pages`, which they keep alive
        self._used_words = 0

        wanted_at = _COUNTS.size + max_rows * _ROW.size
        updates_at = wanted_at + 8 * max_rows
        tables_at = updates_at + 4 * max_rows * _MOST_UPDATES
        self._device, self._buffer = device, device.reserve(tables_at + 4 * self._table_words, huge=False)
        start = self._buffer.address
        self.count, self.wanted_count, self.rows = start, start + 8, start + _COUNTS.size
        self.wanted, self.updates, self.tables = start + wanted_at, start + updates_at, start + tables_at
        self._wanted: list[int] = []
        adapted = (weight for op in ops if isinstance(op, AdaptDown) for weight in op.weights)
        self.adapter_count = max((number for weight in adapted for number in terms_of(weight)), default=0)
        if self.adapter_count:
            self._adapters, self._wanted_adapters = device.allocate(4 * max_rows), device.allocate(4 * max_rows)

    def adapters(self, narrow: bool) -> int:
        """Where the number of each row's adapter is, or of each wanted row's."""
        return self._wanted_adapters if narrow else self._adapters

    def write(self, segments: Sequence[Segment]) -> None:
        if not 0 < len(segments) <= self.max_rows:
            raise ValueError(f"a step has 1 to {self.max_rows} rows, not {len(segments)} segments")
        for segment in segments:
            if id(segment.pages) not in self._written:
                self._write_tables(segments)
                break
        rows: list[bytes] = []
        wanted: list[int] = []
        updates: list[int] = []
        for segment in segments:
            tables = self._written[id(segment.pages)]
            self._check(segment, tables)
            for row in rows_of(segment, len(rows), tables.entry, updates):
                token, position = row[:2]
                if not (0 <= token < self._tokens and position < self._context):
                    raise ValueError(f"token {token} at position {position} is out of range")
                rows.append(_ROW.pack(*row))
            wanted += range(len(rows) - segment.wanted - len(segment.tree.tokens), len(rows))
        if len(rows) > self.max_rows:
            raise ValueError(f"a step has 1 to {self.max_rows} rows, not {len(rows)}")
        self._device.write(self.count, _COUNTS.pack(len(rows), len(wanted)) + b"".join(rows))
        if updates:
            self._device.write(self.updates, array("i", updates).tobytes())
        if wanted != self._wanted:
            self._device.write(self.wanted, array("q", wanted).tobytes())
            self._wanted = wanted
        if self.adapter_count:
            self._write_adapters(segments, wanted)

    def _write_adapters(self, segments: Sequence[Segment], wanted: list[int]) -> None:
        """An adapter with a number beyond this graph's changes none of its matrices."""
        numbers = array("i")
        for segment in segments:
            number = segment.adapter if 0 < segment.adapter <= self.adapter_count else 0
            numbers.extend([number] * (len(segment.trunk) + len(segment.tree.tokens)))
        self._device.write(self._adapters, numbers.tobytes())
        if wanted:
            self._device.write(self._wanted_adapters, array("i", [numbers[row] for row in wanted]).tobytes())

    def _write_tables(self, segments: Sequence[Segment]) -> None:
        """New tables go after the others. Once most of those are out of use, the step's are written afresh."""
        needed = sum(len(ids) + 1 for segment in segments for _, ids in segment.pages)
        if needed > self._table_words:
            raise ValueError("invalid segments: their page tables are longer than the context")
        if self._used_words > min(4 * needed, self._table_words - needed) or len(self._written) > 4 * self.max_rows:
            self._written.clear()
            self._used_words = 0
        for segment in segments:
            if id(segment.pages) not in self._written:
                self._append_tables(segment.pages)

    def _append_tables(self, pages: Sequence[Pages]) -> None:
        """An entry has a word for each window, which says where the id of that window's page 0 would be."""
        entry, words = self._used_words, array("i", [0] * len(pages))
        least_start, places = 0, float("inf")
        for index, ((first, ids), window, count) in enumerate(
            zip(pages, self._windows, self._page_counts, strict=True)
        ):
            if not ids or min(ids) < 0 or max(ids) >= count or (first and not window):
                raise ValueError(f"invalid segment: it has the pages {pages}")
            if first and window and window in self._read_windows:
                least_start = max(least_start, first * PAGE + window - 1)
            places = min(places, (first + len(ids)) * PAGE)
            words[index] = entry + len(words) - first
            words.extend(ids)
        self._device.write(self.tables + 4 * entry, words.tobytes())
        self._written[id(pages)] = _Tables(pages, entry, least_start, places)
        self._used_words += len(words)

    def _check(self, segment: Segment, tables: _Tables) -> None:
        start, trunk, (guesses, parents), wanted, _, slots, _, _ = segment
        rows = len(trunk) + len(guesses)
        valid = len(trunk) > 0 and 0 <= wanted <= len(trunk) and len(parents) == len(guesses)
        valid = valid and tables.least_start <= start and start + rows <= tables.places
        if parents:
            valid = valid and len(parents) <= MAX_ROWS and _is_depth_first(parents)
        if self._slot_count:
            valid = valid and len(slots) == rows + 1 and all(map(self._is_in_pools, slots))
            valid = valid and all(guess.updates for guess in slots[len(trunk) + 1 :])
        if not valid:
            raise ValueError(f"invalid segment: {segment}")

    def _is_in_pools(self, slot: Slot) -> bool:
        updates = slot.updates
        if updates and (len(updates) > MAX_ROWS or min(updates) < 0 or max(updates) >= self._update_count):
            return False
        return 0 <= slot.id < self._slot_count


def _is_depth_first(parents: Sequence[int]) -> bool:
    """Each guess must hang from the path that leads to the guess before it."""
    path = [-1]
    for index, parent in enumerate(parents):
        while path and path[-1] != parent:
            path.pop()
        if not path:
            return False
        path.append(index)
    return True
