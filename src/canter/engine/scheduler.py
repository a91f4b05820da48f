"""Which sequences run in a step, and with how many tokens."""

import time
from collections import deque
from itertools import islice

from canter.engine.cache import Cache
from canter.engine.sequence import Sequence
from canter.graph.batch import MAX_ROWS, PAGE

MAX_RUNNING = MAX_ROWS // 2
ROWS_BESIDE_ANSWERS = 64  # prompt tokens in a step while answers are flowing, so that they keep flowing


class Scheduler:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0

    def trunks(self) -> dict[Sequence, int]:
        """How many of its pending tokens each sequence would like to run."""
        if self.waiting:
            self._admit()
        trunks = {sequence: 1 for sequence in self.running if sequence.pending == 1}
        if len(trunks) == len(self.running):
            return trunks
        reading = [sequence for sequence in self.running if sequence not in trunks]
        rows = min(MAX_ROWS - len(trunks), max(ROWS_BESIDE_ANSWERS, 4 * len(trunks))) if trunks else MAX_ROWS
        # The oldest prompt is sure of a quarter, so it cannot starve. The rest goes to the shortest.
        oldest = reading[0]
        trunks[oldest] = min(oldest.pending, rows // 4)
        rows -= trunks[oldest]
        for sequence in sorted(reading, key=lambda each: each.pending):
            if more := min(sequence.pending - trunks.get(sequence, 0), rows):
                trunks[sequence] = trunks.get(sequence, 0) + more
                rows -= more
        return {sequence: trunks[sequence] for sequence in self.running if sequence in trunks}

    def make_room(self, sequence: Sequence, trunk: int) -> bool:
        """Reserve a trunk's memory, preempting younger sequences for it, and at last the sequence itself."""
        while sequence.lease and not self._cache.reserve(sequence.lease, trunk, 0):
            self.set_aside(self.running[-1])
            self.preemptions += 1
        return sequence.lease is not None

    def set_aside(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.lease:
            self._cache.close(sequence.lease)
            sequence.lease = None
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _admit(self) -> None:
        reading = [sequence for sequence in self.running if sequence.pending > 1]
        for sequence in list(islice(self.waiting, MAX_RUNNING - len(self.running))):
            if self._cache.shares_prefixes and any(_is_about_to_read(other, sequence) for other in reading):
                continue
            sequence.lease = self._cache.open(sequence.tokens, sequence.skippable, sequence.salt)
            if self.running and self._promised([*reading, sequence]) > self._cache.budget:
                self._cache.close(sequence.lease)
                sequence.lease = None
                return
            if sequence.cached_tokens is None:
                sequence.cached_tokens, sequence.started = sequence.lease.length, time.perf_counter()
            self.waiting.remove(sequence)
            self.running.append(sequence)
            reading.append(sequence)

    def _promised(self, reading: list[Sequence]) -> int:
        """What will be held once these have read their prompts, with a little for each running answer to grow into."""
        size = self._cache.bytes_for
        growth = sum(size(len(each.tokens)) - size(len(each.tokens) - each.pending) for each in reading)
        return self._cache.held_bytes + growth + (len(self.running) + 1) * size(1)


def _is_about_to_read(other: Sequence, sequence: Sequence) -> bool:
    """Whether the next page that `other` computes is one that `sequence` could then take from the cache."""
    end = (len(other.tokens) - other.pending) // PAGE * PAGE + PAGE
    if other.salt != sequence.salt or end > min(len(other.tokens), sequence.skippable):
        return False
    return other.tokens[:end] == sequence.tokens[:end]
