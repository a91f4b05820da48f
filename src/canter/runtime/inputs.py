"""A batch in the device's memory."""

import struct
from array import array

from canter.compiler.memory import record_format
from canter.devices.device import Device
from canter.graph.batch import MAX_ROWS, PAGE, Batch, Row, Segment, oldest_page, rows_of
from canter.graph.state import StateLayout, StateMemory

_ROW = struct.Struct(record_format(Row))
_HEADER = struct.Struct("qq48x")  # the two counts, alone in a cache line


class Inputs:
    """The addresses of a step's rows. Kernels trust them, so `write` checks all that it is given."""

    def __init__(self, vocabulary: int, context: int, layout: StateLayout, memory: StateMemory, device: Device) -> None:
        self._vocabulary, self._context, self._windows, self._memory = vocabulary, context, layout.windows, memory
        rows_at = _HEADER.size + 8 * MAX_ROWS
        tables_at = rows_at + MAX_ROWS * _ROW.size
        table_bytes = (
            4
            * MAX_ROWS
            * sum((min(window or context, context) + 2 * MAX_ROWS) // PAGE + 3 for window in layout.windows)
        )
        self._device, self._buffer = device, device.reserve(tables_at + table_bytes, huge=False)
        start = self._buffer.address
        self.count, self.wanted_count, self.wanted = start, start + 8, start + _HEADER.size
        self.rows, self.tables = start + rows_at, start + tables_at

    def write(self, batch: Batch) -> None:
        rows: list[bytes] = []
        wanted, tables = array("q"), array("i")
        for segment in batch:
            self._check(segment)
            for row in rows_of(segment, len(rows), len(tables)):
                if not (0 <= row[0] < self._vocabulary and row[1] < self._context):
                    raise ValueError(f"token {row[0]} at position {row[1]} is out of range")
                rows.append(_ROW.pack(*row))
            wanted.extend(range(len(rows) - segment.wanted - len(segment.tree.tokens), len(rows)))
            entry = len(tables)
            tables.extend([0] * len(segment.pages))
            for index, (first, ids) in enumerate(segment.pages):
                tables[entry + index] = len(tables) - first
                tables += ids
        if not 0 < len(rows) <= MAX_ROWS:
            raise ValueError(f"a step has 1 to {MAX_ROWS} rows, not {len(rows)}")
        self._device.write(self.count, _HEADER.pack(len(rows), len(wanted)) + wanted.tobytes())
        self._device.write(self.rows, b"".join(rows))
        self._device.write(self.tables, tables.tobytes())

    def _check(self, segment: Segment) -> None:
        start, trunk, (guesses, parents), wanted, pages, slots, _ = segment
        rows = len(trunk) + len(guesses)
        valid = start >= 0 and 0 <= wanted <= len(trunk) > 0 and len(parents) == len(guesses)
        path = [-1]
        for index, parent in enumerate(parents):
            valid = valid and parent in path
            path = [*(node for node in path if node <= parent), index]
        for (first, ids), window, (_, count) in zip(pages, self._windows, self._memory.pages, strict=True):
            valid = valid and first <= oldest_page(start, window) and start + rows <= (first + len(ids)) * PAGE
            valid = valid and min(ids) >= 0 and max(ids) < count
        if count := self._memory.slots.capacity:
            valid = valid and len(slots) == rows + 1 and min(slots) >= 0 and max(slots) < count
        if not valid:
            raise ValueError(f"invalid segment: {segment}")
