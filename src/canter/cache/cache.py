"""The one owner of pages of keys and values, slots of recurrent state, and cached prefixes."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from canter.cache.pool import Pool
from canter.cache.prefixes import Kept, Prefix, Prefixes
from canter.devices.ledger import Account
from canter.graph.batch import MAX_ROWS, PAGE, Move, Pages, Slot, oldest_page
from canter.graph.state import StateLayout

SNAPSHOT_INTERVAL = 256
RECENT_SNAPSHOTS = 16  # that a sequence leaves behind it, so that its memory stops growing
WORKING_SLOTS = 5  # the most that a trunk needs: the state before it and after it, and three snapshots on the way
UPDATES_SHARE = 0.25  # of the budget, at most: on a GPU a pool takes all its memory at once


@dataclass(eq=False)
class Lease:
    """What one running sequence holds."""

    salt: bytes
    prefix: Prefix
    length: int  # tokens whose state is committed
    tables: tuple[Pages, ...]  # replaced and never changed, so that a batch can tell what it has seen before
    slots: list[Slot]  # the committed state; during a step, also that after each row, as if the guesses were a chain
    snapshot_lengths: tuple[int, ...]  # at which later prompts are likely to part from this one
    recent: deque[Prefix] = field(default_factory=deque)
    reserved: int = 0  # the places that its pages were last asked to reach


def bytes_for(layout: StateLayout, length: int) -> int:
    """The most that a sequence holds on its way to `length` tokens, without guesses."""
    total, pages = WORKING_SLOTS * layout.slot_bytes, -(-length // PAGE)
    for window, page_bytes in zip(layout.windows, layout.page_bytes, strict=True):
        total += page_bytes * (min(pages, (window + MAX_ROWS) // PAGE + 2) if window else pages)
    return total


def shares_for(layout: StateLayout) -> list[float]:
    """How much of the budget each pool may take: all of it, but for the pool of updates."""
    return [*(float(size > 0) for size in layout.unit_bytes[:-1]), UPDATES_SHARE if layout.update_bytes else 0]


def capacities_for(layout: StateLayout, budget: int) -> list[int]:
    """The units in each pool."""
    pools = zip(shares_for(layout), layout.unit_bytes, strict=True)
    return [int(budget * share) // size if size else 0 for share, size in pools]


class Cache:
    """Running sequences and cached prefixes share the account's budget. It keeps the books, and touches no memory."""

    def __init__(
        self, layout: StateLayout, account: Account, give_back: Callable[[int, int], None], *, prefixes: bool
    ) -> None:
        """`give_back` returns the memory of a pool's unit to the system."""
        self.account, self.shares_prefixes = account, prefixes
        self.bytes_for = partial(bytes_for, layout)
        self._pools = [Pool(size, partial(give_back, index)) for index, size in enumerate(layout.unit_bytes)]
        self._windows = dict(zip(self._pools, layout.windows, strict=False))  # of the pools of pages
        self._slots, self._updates = self._pools[-2:]
        self._most_update_bytes = capacities_for(layout, account.budget)[-1] * layout.update_bytes
        self._recurrent, self._sliding = layout.slot_bytes > 0, any(layout.windows)
        self._snapshots = prefixes and (self._recurrent or self._sliding)
        self._prefixes = Prefixes(self._snapshots)

    @property
    def held_bytes(self) -> int:
        return sum(pool.held_bytes for pool in self._pools)

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self._pools)

    def held_by(self, leases: Iterable[Lease]) -> int:
        """What would be held if these were the only ones."""
        units: list[set[int]] = [set() for _ in self._pools]
        for lease in leases:
            for held, ids in zip(units, [*(table.ids for table in lease.tables), *_units(lease.slots)], strict=True):
                held.update(ids)
        return sum(len(held) * pool.unit_bytes for held, pool in zip(units, self._pools, strict=True))

    def open(self, tokens: "array[int]", limit: int, salt: bytes = b"") -> Lease:
        """Start a sequence from the longest cached prefix of at most `limit` of its tokens, among those of its salt."""
        shared = self._prefixes.longest(tokens, salt, limit)
        prefix = self._prefixes.resumable(shared)
        updates = (prefix.snapshot or {}).get(self._updates, ())
        if updates and self.bytes_for(len(tokens)) + len(updates) * self._updates.unit_bytes > self.account.ceiling():
            prefix = self._prefixes.root  # beside those updates, its first step might never fit
        self._prefixes.enter(prefix)
        ancestry, snapshot, tables = list(prefix.ancestry())[::-1], prefix.snapshot or {}, []
        for pool, window in self._windows.items():
            ids = tuple(snapshot.get(pool, ()) if window else (each.pages[pool][0] for each in ancestry))
            pool.retain(ids, held=True)
            tables.append(Pages(prefix.length // PAGE - len(ids), ids))
        slots = [Slot(id, tuple(snapshot[self._updates])) for id in snapshot.get(self._slots, ())]
        for pool, units in self._by_pool(slots).items():
            pool.retain(units, held=True)
        # Later prompts tend to part from this one where it parted from an earlier one, or near its end.
        snapshot_lengths = shared.length, (len(tokens) - 1) // PAGE * PAGE
        return Lease(salt, prefix, prefix.length, tuple(tables), slots, snapshot_lengths)

    def reserve(self, lease: Lease, trunk: int) -> bool:
        """Take the pages and slots for a step's trunk, or nothing if the budget lacks them."""
        if not self._recurrent:
            return self._take(lease, lease.length + trunk, [])
        # A slot that a snapshot has, or is about to have, is never written again.
        fresh = [self._is_snapshot(lease, lease.length + row) for row in range(trunk)]
        fresh[0] = not lease.slots or self._slots.is_shared(lease.slots[0].id)
        return self._take(lease, lease.length + trunk, fresh)

    def reserve_guesses(self, lease: Lease, guesses: int) -> bool:
        """Likewise, for the guesses that follow the trunk. Each takes an update, and no slot."""
        return self._take(lease, lease.reserved + guesses, [], guesses if self._recurrent else 0)

    def reserve_pages(self, lease: Lease, places: int) -> bool:
        """Pages alone, up to so many places, for a draft head that writes ahead of the step."""
        reserved = lease.reserved
        taken = self._take(lease, places, [])
        lease.reserved = reserved
        return taken

    def moves(self, lease: Lease, trunk: int, path: Sequence[int]) -> list[list[Move]]:
        """For each window, what brings the keys of these guesses to the positions after the trunk."""
        start = lease.length + trunk
        places = [(start + node, start + depth) for depth, node in enumerate(path) if node != depth]
        return [
            [Move(ids[old // PAGE - first], old % PAGE, ids[new // PAGE - first], new % PAGE) for old, new in places]
            for first, ids in lease.tables
        ]

    def commit(self, lease: Lease, tokens: "array[int]", trunk: int, path: Sequence[int] = ()) -> None:
        """Keep the step's trunk and these guesses, which are `tokens` from the lease's length on. Forget the others."""
        start, slots = lease.length, lease.slots
        lease.length += trunk + len(path)
        if slots:
            written = slots[1 : trunk + 1]
            for node in path:
                written.append(written[-1].then(slots[trunk + 1 + node]))
            lease.slots = written[-1:]
        if self.shares_prefixes and start // PAGE != lease.length // PAGE:
            for length in range(start // PAGE * PAGE + PAGE, lease.length + 1, PAGE):
                self._publish(lease, tokens, length, [written[length - start - 1]] if slots else [])
        if slots:
            kept = self._by_pool(lease.slots)
            for pool, units in self._by_pool(slots).items():
                pool.release(set(units).difference(kept[pool]), held=True)
        if self._sliding:
            self._slide(lease)

    def close(self, lease: Lease) -> None:
        for pool, table in zip(self._windows, lease.tables, strict=True):
            pool.release(table.ids, held=True)
        for pool, units in self._by_pool(lease.slots).items():
            pool.release(units, held=True)
        self._prefixes.leave(lease.prefix)
        # However small the idle budget, the conversation that just ended can go on.
        idle_budget = max(self.account.idle_budget, self.bytes_for(lease.length))
        while self.used_bytes - self.held_bytes > idle_budget and self.evict():
            pass

    def evict(self) -> bool:
        """Drop the least recently used piece of a prefix, if there is any."""
        return self._prefixes.evict()

    def clear(self) -> None:
        """Forget every prefix, and the memory itself. No lease may be open."""
        for pool in self._pools:
            pool.close()
        while self.evict():
            pass

    def _by_pool(self, slots: Sequence[Slot]) -> Kept:
        """The slots and updates that these states are made of, each once, and the updates in their order."""
        ids, updates = _units(slots)
        return {self._slots: ids, self._updates: updates}

    def _take(self, lease: Lease, places: int, fresh: list[bool], updates: int = 0) -> bool:
        """Pages up to `places`, a slot for each further row (a fresh one, or else the one before it), and updates."""
        missing = [max(-(-places // PAGE) - first - len(ids), 0) for first, ids in lease.tables]
        if any(missing) or any(fresh) or updates:
            counts = [*missing, sum(fresh), updates]
            needed = sum(count * pool.unit_bytes for count, pool in zip(counts, self._pools, strict=True))
            room = self._most_update_bytes - updates * self._updates.unit_bytes  # for the updates that exist
            if self.held_bytes + needed > self.account.allowance() or self._updates.held_bytes > room:
                return False
            while (self.used_bytes + needed > self.account.budget or self._updates.used_bytes > room) and self.evict():
                pass
            self.account.ledger.make_room(needed)
        if any(missing):
            lease.tables = tuple(
                Pages(first, (*ids, *(pool.take() for _ in range(count))))
                for (first, ids), pool, count in zip(lease.tables, self._windows, missing, strict=True)
            )
        for is_fresh in fresh:
            slot = Slot(self._slots.take() if is_fresh else lease.slots[-1].id)
            lease.slots += [slot] if lease.slots else [slot, slot]  # a first row reads nothing, from any slot
        for _ in range(updates):
            last = lease.slots[-1]
            lease.slots.append(Slot(last.id, (*last.updates, self._updates.take())))
        lease.reserved = places
        return True

    def _slide(self, lease: Lease) -> None:
        """Let go of the pages that have left their windows."""
        for index, (pool, window) in enumerate(self._windows.items()):
            first, ids = lease.tables[index]
            if window and (behind := oldest_page(lease.length, window) - first):
                pool.release(ids[:behind], held=True)
                _replace_table(lease, index, Pages(first + behind, ids[behind:]))

    def _is_snapshot(self, lease: Lease, length: int) -> bool:
        return self._snapshots and (length % SNAPSHOT_INTERVAL == 0 or length in lease.snapshot_lengths)

    def _publish(self, lease: Lease, tokens: "array[int]", length: int, slot: list[Slot]) -> None:
        """Add the page that ends at `length` to the prefixes."""
        page, tables = length // PAGE - 1, dict(zip(self._windows, lease.tables, strict=True))
        own: Kept = {pool: [table.ids[page]] for pool, table in tables.items() if not self._windows[pool]}
        lease.prefix = prefix = self._prefixes.extend(lease.prefix, tokens, lease.salt, own)
        for pool, known in prefix.pages.items():
            if known != own[pool]:  # of two copies, keep one
                pool.retain(known, held=True)
                pool.release(own[pool], held=True)
                ids = tables[pool].ids
                _replace_table(lease, self._pools.index(pool), Pages(0, (*ids[:page], *known, *ids[page + 1 :])))
        if self._is_snapshot(lease, length) and not prefix.snapshot:
            snapshot = self._by_pool(slot)
            for pool, (first, ids) in tables.items():
                if window := self._windows[pool]:
                    snapshot[pool] = ids[oldest_page(length, window) - first : page + 1 - first]
            self._prefixes.save(prefix, snapshot)
            if length not in lease.snapshot_lengths:
                lease.recent.append(prefix)
            if len(lease.recent) > RECENT_SNAPSHOTS:
                self._prefixes.discard_snapshot(lease.recent.popleft())


def _units(slots: Sequence[Slot]) -> tuple[list[int], list[int]]:
    """Of a lease's states, only the first and those of guesses have updates, and the last guess lists all theirs."""
    ends = (*slots[0].updates, *slots[-1].updates) if slots else ()
    return list({slot.id for slot in slots}), list(dict.fromkeys(ends))


def _replace_table(lease: Lease, index: int, table: Pages) -> None:
    lease.tables = *lease.tables[:index], table, *lease.tables[index + 1 :]
