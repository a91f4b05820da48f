"""Which sequences run in a step, and with how many tokens.

Rows and memory are shared between groups, so that a request with many samples counts for no more than one with few.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from canter.cache import Cache
from canter.decoding.sequence import Sequence
from canter.graph.batch import MAX_ROWS, PAGE

MAX_ANSWERS = MAX_ROWS // 2  # in a step, and running for any one group
ROWS_BESIDE_ANSWERS = 64  # prompt tokens in a step while answers are flowing, so that they keep flowing
MOST_OVERTAKINGS = 32  # of a sequence that waits for memory, after which no later one goes before it


@dataclass(eq=False)
class SequenceGroup:
    name: Hashable
    running: list[Sequence] = field(default_factory=list)
    waiting: deque[Sequence] = field(default_factory=deque)


class Scheduler:
    def __init__(self, cache: Cache, max_rows: int, stopped: Callable[[Sequence], None]) -> None:
        """`stopped` is told of each sequence that loses its lease."""
        self._cache, self._max_rows, self._stopped = cache, max_rows, stopped
        self.groups: dict[Hashable, SequenceGroup] = {}
        self.group_of: dict[Sequence, SequenceGroup] = {}
        self.running: list[Sequence] = []
        self.waiting = self.preemptions = 0
        self._overtakings: dict[Sequence, int] = {}  # of those that have had to wait for memory
        self._turn = 0

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            name = sequence.job.group or sequences[0].arrival
            group = self.group_of[sequence] = self.groups.setdefault(name, SequenceGroup(name))
            group.waiting.append(sequence)
            self.waiting += 1

    def remove(self, sequence: Sequence) -> None:
        group = self.group_of.pop(sequence)
        if sequence.lease:
            self._stop(sequence, group)
        else:
            group.waiting.remove(sequence)
            self.waiting -= 1
        self._overtakings.pop(sequence, None)
        if not (group.running or group.waiting):
            del self.groups[group.name]

    def close(self) -> None:
        """It may be kept for its counts, but must keep nothing else alive."""
        self._stopped = lambda sequence: None

    def set_aside(self, sequence: Sequence) -> None:
        """It resumes from whatever the cache then has of it."""
        group = self.group_of[sequence]
        self._stop(sequence, group)
        group.waiting.appendleft(sequence)
        self.waiting += 1

    def admit(self) -> Iterator[Sequence]:
        """Start the waiting sequences that memory allows, in order of rank. One that does not fit may be overtaken."""
        candidates = [each for group in self.groups.values() for each in _next_in(group)]
        if not candidates:
            return
        rank = self._ranking(candidates)
        reading = [sequence for sequence in self.running if sequence.pending > 1]
        refused_groups, refused_length = set(), inf
        for sequence in sorted(candidates, key=rank):
            group = self.group_of[sequence]
            if group in refused_groups:
                continue
            if self._cache.shares_prefixes and any(_is_about_to_read(other, sequence) for other in reading):
                continue
            if len(sequence.tokens) < refused_length and self._start(sequence, group, reading, rank):
                reading = [each for each in (*reading, sequence) if each.lease]
                yield sequence
            else:
                refused_groups.add(group)
                refused_length = min(refused_length, len(sequence.tokens))
                self._overtakings.setdefault(sequence, 0)

    def hopeless(self) -> list[Sequence]:
        """Those that could not run even alone, since later models have taken the memory."""
        heads = [group.waiting[0] for group in self.groups.values() if group.waiting]
        return [each for each in heads if self._cache.bytes_for(len(each.tokens)) > self._cache.account.ceiling()]

    def schedule(self) -> dict[Sequence, int]:
        """How many of its pending tokens each sequence runs, with the memory for those reserved."""
        trunks: dict[Sequence, int] = {}
        prompts: dict[Sequence, int] = {}
        for sequence in self.running:
            assert sequence.lease
            pending = len(sequence.tokens) - sequence.lease.length
            if sequence.cursor and not sequence.cursor.ready:
                pending -= 1  # the last token's row chooses the next, which needs a mask
            if pending == 1:
                trunks[sequence] = 1
            elif pending:
                prompts[sequence] = pending
        if len(trunks) > MAX_ANSWERS:
            trunks = dict.fromkeys(self._take_turns(trunks), 1)
        if prompts:
            trunks |= self._deal_rows(prompts, answers=len(trunks))
        for sequence, trunk in list(trunks.items()):
            while sequence.lease and not self._cache.reserve(sequence.lease, trunk):
                if trunk > MAX_ROWS:  # the cache promises room for no more
                    trunks[sequence] = trunk = MAX_ROWS
                    continue
                last = max(self.running, key=self._ranking())
                self._preempt(last)
                trunks.pop(last, None)
        return trunks

    def _take_turns(self, answers: Iterable[Sequence]) -> list[Sequence]:
        """Each group's first, then each one's second, and so on. Who is first goes round from step to step."""
        self._turn += 1
        by_group: dict[SequenceGroup, deque[Sequence]] = {}
        for sequence in answers:
            by_group.setdefault(self.group_of[sequence], deque()).append(sequence)
        queues = deque(by_group.values())
        queues.rotate(-self._turn * MAX_ANSWERS)
        for queue in queues:
            queue.rotate(-self._turn * (MAX_ANSWERS // len(queues) or 1))
        chosen: list[Sequence] = []
        while len(chosen) < MAX_ANSWERS:
            queue = queues.popleft()
            chosen.append(queue.popleft())
            if queue:
                queues.append(queue)
        return chosen

    def _deal_rows(self, prompts: dict[Sequence, int], answers: int) -> dict[Sequence, int]:
        """The oldest prompt gets a quarter, so it cannot starve. The rest goes to the group with least to read."""
        rows = min(MAX_ROWS - answers, max(ROWS_BESIDE_ANSWERS, 4 * answers)) if answers else MAX_ROWS
        # Only rows that want no logits may make a step longer, since a row of those takes a megabyte.
        if not answers and len(prompts) <= MAX_ANSWERS and not any(sequence.scores for sequence in prompts):
            rows = self._max_rows
        unread: Counter[SequenceGroup] = Counter()
        for sequence, pending in prompts.items():
            unread[self.group_of[sequence]] += pending
        oldest = next(iter(prompts))
        dealt = Counter({oldest: min(prompts[oldest], rows // 4)})
        rows -= dealt[oldest]
        for sequence in sorted(prompts, key=lambda each: (unread[self.group_of[each]], prompts[each])):
            if more := min(prompts[sequence] - dealt[sequence], rows):
                dealt[sequence] += more
                rows -= more
        return dealt

    def _ranking(self, candidates: Iterable[Sequence] = ()) -> Callable[[Sequence], tuple[bool, int]]:
        """Who has the better claim to memory: those within their group's equal share of it, and then the oldest."""
        share = self._cache.account.ceiling() / len(self.groups)
        claimed: Counter[SequenceGroup] = Counter()
        ranks = {}
        for sequence in sorted([*self.running, *candidates], key=lambda each: each.arrival):
            group = self.group_of[sequence]
            claimed[group] += self._cache.bytes_for(len(sequence.tokens))
            entitled = claimed[group] <= share or self._overtakings.get(sequence, 0) >= MOST_OVERTAKINGS
            ranks[sequence] = not entitled, sequence.arrival
        return ranks.__getitem__

    def _start(
        self,
        sequence: Sequence,
        group: SequenceGroup,
        reading: list[Sequence],
        rank: Callable[[Sequence], tuple[bool, int]],
    ) -> bool:
        """If the memory is there, or can be had from sequences of lower rank."""
        sequence.lease = self._cache.open(sequence.tokens, sequence.skippable, sequence.salt)
        if not self._fits(sequence, reading, self._cache.held_bytes, len(self.running)):
            lower = sorted((each for each in self.running if rank(each) > rank(sequence)), key=rank)
            higher = [each for each in self.running if rank(each) < rank(sequence)]
            held = self._cache.held_by(each.lease for each in (*higher, sequence) if each.lease) if lower else inf
            if not self._fits(sequence, [each for each in reading if each in higher], held, len(higher)):
                self._cache.close(sequence.lease)
                sequence.lease = None
                return False
            while lower and not self._fits(sequence, reading, self._cache.held_bytes, len(self.running)):
                self._preempt(lower.pop())
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.started = sequence.lease.length, time.perf_counter()
            for other in self._overtakings:
                self._overtakings[other] += not other.lease and other.arrival < sequence.arrival
        group.waiting.remove(sequence)
        self.waiting -= 1
        group.running.append(sequence)
        self.running.append(sequence)
        return True

    def _fits(self, sequence: Sequence, reading: list[Sequence], held: float, others: int) -> bool:
        """Whether it can read its prompt, while the others read theirs and each answer has a little to grow into."""
        size, allowance = self._cache.bytes_for, self._cache.account.allowance()
        if not others:
            return size(len(sequence.tokens)) <= allowance
        leases = [(each.lease, len(each.tokens)) for each in (*reading, sequence) if each.lease]
        growth = sum(size(length) - size(lease.length) for lease, length in leases)
        return held + growth + (others + 1) * size(1) <= allowance

    def _preempt(self, sequence: Sequence) -> None:
        self.set_aside(sequence)
        self.preemptions += 1

    def _stop(self, sequence: Sequence, group: SequenceGroup) -> None:
        assert sequence.lease
        self._cache.close(sequence.lease)
        sequence.lease = None
        group.running.remove(sequence)
        self.running.remove(sequence)
        self._stopped(sequence)


def _next_in(group: SequenceGroup) -> Iterable[Sequence]:
    return islice(group.waiting, MAX_ANSWERS - len(group.running))


def _is_about_to_read(other: Sequence, sequence: Sequence) -> bool:
    """Whether the next page that `other` computes is one that `sequence` could then take from the cache."""
    end = (len(other.tokens) - other.pending) // PAGE * PAGE + PAGE
    if other.salt != sequence.salt or end > min(len(other.tokens), sequence.skippable):
        return False
    return other.tokens[:end] == sequence.tokens[:end]
