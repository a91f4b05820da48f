"""The one owner of pages of keys and values, slots of recurrent state, and cached prefixes."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from canter.devices.device import Memory
from canter.devices.memory import Buffer
from canter.engine.pool import Pool
from canter.engine.prefixes import Kept, Prefix, Prefixes
from canter.graph.batch import MAX_ROWS, PAGE, Pages, oldest_page
from canter.graph.state import StateLayout, StateMemory
from canter.kernels.pages import Move

SNAPSHOT_INTERVAL = 256
RECENT_SNAPSHOTS = 16  # that a sequence leaves behind it, so that its memory stops growing
WORKING_SLOTS = 5  # the most that a trunk needs: the state before it and after it, and three snapshots on the way


@dataclass(eq=False)
class Lease:
    """What one running sequence holds."""

    salt: bytes
    prefix: Prefix
    length: int  # tokens whose state is committed
    tables: list[Pages]
    slots: list[int]  # the committed state; during a step, also where each row leaves its own
    landmarks: tuple[int, ...]  # lengths at which a snapshot is likely to be wanted again
    recent: deque[Prefix] = field(default_factory=deque)


class Cache:
    """Running sequences and cached prefixes share `budget` bytes, and prefixes alone keep at most `idle_budget`."""

    def __init__(
        self,
        layout: StateLayout,
        budget: int,
        idle_budget: int,
        *,
        prefixes: bool,
        reserve: Callable[[int], Memory] = Buffer,
    ) -> None:
        self.budget, self._idle_budget = budget, idle_budget
        self._pages = {
            Pool(size, budget, reserve): window for size, window in zip(layout.page_bytes, layout.windows, strict=True)
        }
        self._slots = Pool(layout.slot_bytes, budget, reserve)
        self.pools = [*self._pages, self._slots]
        self._recurrent = layout.slot_bytes > 0
        self._snapshots = prefixes and (self._recurrent or any(layout.windows))
        self.shares_prefixes = prefixes
        self._prefixes = Prefixes(self._snapshots)
        self.memory = StateMemory(tuple(pool.units for pool in self._pages), self._slots.units)

    @property
    def held_bytes(self) -> int:
        return sum(pool.held_bytes for pool in self.pools)

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self.pools)

    def bytes_for(self, length: int) -> int:
        """The most that a sequence holds on its way to `length` tokens, without guesses."""
        pages = -(-length // PAGE)
        return WORKING_SLOTS * self._slots.unit_bytes + sum(
            pool.unit_bytes * (min(pages, (window + MAX_ROWS) // PAGE + 2) if window else pages)
            for pool, window in self._pages.items()
        )

    def open(self, tokens: "array[int]", limit: int, salt: bytes = b"") -> Lease:
        """Start a sequence from the longest cached prefix of at most `limit` of its tokens, among those of its salt."""
        shared = self._prefixes.longest(tokens, salt, limit)
        prefix = self._prefixes.resumable(shared)
        self._prefixes.enter(prefix)
        ancestry, snapshot, tables = list(prefix.ancestry())[::-1], prefix.snapshot or {}, []
        for pool, window in self._pages.items():
            ids = array("i", snapshot.get(pool, ()) if window else (each.pages[pool][0] for each in ancestry))
            pool.retain(ids, held=True)
            tables.append(Pages(prefix.length // PAGE - len(ids), ids))
        slots = list(snapshot.get(self._slots, ()))
        self._slots.retain(slots, held=True)
        # Later prompts tend to part from this one where it parted from an earlier one, or near its end.
        return Lease(salt, prefix, prefix.length, tables, slots, (shared.length, (len(tokens) - 1) // PAGE * PAGE))

    def reserve(self, lease: Lease, trunk: int, guesses: int) -> bool:
        """Take the pages and slots for one step, or nothing if the budget lacks them."""
        pages = (lease.length + trunk + guesses - 1) // PAGE + 1
        if not self._recurrent and all(first + len(ids) >= pages for first, ids in lease.tables):
            return True
        # A slot that a snapshot has, or is about to have, is never written again.
        fresh = [self._recurrent and self._is_snapshot(lease, lease.length + row) for row in range(trunk)]
        fresh[0] = self._recurrent and (not lease.slots or self._slots.is_shared(lease.slots[0]))
        fresh += [self._recurrent] * guesses
        missing = [max(pages - first - len(ids), 0) for first, ids in lease.tables]
        needed = sum(count * pool.unit_bytes for count, pool in zip([*missing, sum(fresh)], self.pools, strict=True))
        if self.held_bytes + needed > self.budget:
            return False
        while self.used_bytes + needed > self.budget and self._prefixes.evict():
            pass
        for count, pool, table in zip(missing, self._pages, lease.tables, strict=True):
            table.ids.extend(pool.take() for _ in range(count))
        if self._recurrent:
            written: list[int] = []
            for new in fresh:
                written.append(self._slots.take() if new else (written or lease.slots)[-1])
            lease.slots = (lease.slots or written[:1]) + written
        return True

    def moves(self, lease: Lease, rows: Sequence[int]) -> list[list[Move]]:
        """For each window, what brings the keys of these rows of the step to consecutive positions."""
        places = [(lease.length + row, lease.length + index) for index, row in enumerate(rows) if row != index]
        return [
            [Move(ids[old // PAGE - first], old % PAGE, ids[new // PAGE - first], new % PAGE) for old, new in places]
            for first, ids in lease.tables
        ]

    def commit(self, lease: Lease, tokens: "array[int]", rows: Sequence[int]) -> None:
        """Keep these rows of the step, which are now `tokens` from the lease's length on, and forget the others."""
        start, slots = lease.length, lease.slots
        lease.length += len(rows)
        for length in range(start // PAGE * PAGE + PAGE, lease.length + 1, PAGE) if self.shares_prefixes else ():
            self._publish(lease, tokens, length, [slots[rows[length - start - 1] + 1]] if slots else [])
        if slots:
            lease.slots = [slots[rows[-1] + 1]]
            self._slots.release(set(slots) - set(lease.slots), held=True)
        for index, (pool, window) in enumerate(self._pages.items()):
            first, ids = lease.tables[index]
            if window and (behind := oldest_page(lease.length, window) - first):
                pool.release(ids[:behind], held=True)
                lease.tables[index] = Pages(first + behind, ids[behind:])

    def close(self, lease: Lease) -> None:
        for pool, table in zip(self._pages, lease.tables, strict=True):
            pool.release(table.ids, held=True)
        self._slots.release(set(lease.slots), held=True)
        self._prefixes.leave(lease.prefix)
        # However small the idle budget, the conversation that just ended can go on.
        self._trim(max(self._idle_budget, self.bytes_for(lease.length)))

    def release(self) -> None:
        """Forget every prefix, and give the pools' memory back. No lease may be open."""
        self._trim(-1)
        for pool in self.pools:
            pool.close()

    def _trim(self, idle_bytes: int) -> None:
        while self.used_bytes - self.held_bytes > idle_bytes and self._prefixes.evict():
            pass

    def _is_snapshot(self, lease: Lease, length: int) -> bool:
        return self._snapshots and (length % SNAPSHOT_INTERVAL == 0 or length in lease.landmarks)

    def _publish(self, lease: Lease, tokens: "array[int]", length: int, slot: list[int]) -> None:
        """Add the page that ends at `length` to the prefixes."""
        page, tables = length // PAGE - 1, dict(zip(self._pages, lease.tables, strict=True))
        own: Kept = {pool: [table.ids[page]] for pool, table in tables.items() if not self._pages[pool]}
        lease.prefix = prefix = self._prefixes.extend(lease.prefix, tokens, lease.salt, own)
        for pool, known in prefix.pages.items():  # of two copies, keep one
            pool.retain(known, held=True)
            pool.release(own[pool], held=True)
            tables[pool].ids[page] = known[0]
        if self._is_snapshot(lease, length) and not prefix.snapshot:
            snapshot: Kept = {self._slots: slot}
            for pool, (first, ids) in tables.items():
                if window := self._pages[pool]:
                    snapshot[pool] = ids[oldest_page(length, window) - first : page + 1 - first]
            self._prefixes.save(prefix, snapshot)
            if length not in lease.landmarks:
                lease.recent.append(prefix)
            if len(lease.recent) > RECENT_SNAPSHOTS:
                self._prefixes.discard_snapshot(lease.recent.popleft())
