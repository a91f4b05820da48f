"""The prefixes that have been computed, as a tree with a page of tokens on each edge."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from canter.cache.pool import Pool
from canter.graph.batch import PAGE

Kept = dict[Pool, Sequence[int]]  # units that the tree has a reference to


@dataclass(eq=False)
class Prefix:
    parent: "Prefix | None"
    key: bytes
    length: int
    pages: Kept  # its last page, for the layers that see every key
    snapshot: Kept | None = None  # the recurrent state after it, and the pages within each sliding window
    children: dict[bytes, "Prefix"] = field(default_factory=dict)
    users: int = 0  # the running sequences whose last whole page this is

    def ancestry(self) -> Iterator["Prefix"]:
        """Itself and the prefixes before it, longest first, but not the empty one."""
        prefix = self
        while prefix.parent:
            yield prefix
            prefix = prefix.parent


class Prefixes:
    """On a model with recurrent state or a sliding window, a sequence can resume only where there is a snapshot."""

    def __init__(self, needs_snapshots: bool) -> None:
        self.root = Prefix(None, b"", 0, {})
        self._needs_snapshots = needs_snapshots
        self._evictable: OrderedDict[Prefix, None] = OrderedDict()  # least recently used first

    def longest(self, tokens: "array[int]", salt: bytes, limit: int) -> Prefix:
        prefix = self.root
        while prefix.length + PAGE <= limit and (child := prefix.children.get(_key(tokens, salt, prefix))):
            prefix = child
        return prefix

    def resumable(self, prefix: Prefix) -> Prefix:
        return next((each for each in prefix.ancestry() if each.snapshot or not self._needs_snapshots), self.root)

    def extend(self, prefix: Prefix, tokens: "array[int]", salt: bytes, pages: Kept) -> Prefix:
        """Move a user on by a page. The prefix may be known already, with pages of the same contents."""
        key = _key(tokens, salt, prefix)
        if key not in prefix.children:
            prefix.children[key] = Prefix(prefix, key, prefix.length + PAGE, _retained(pages))
        self.enter(prefix.children[key])
        self.leave(prefix)
        return prefix.children[key]

    def enter(self, prefix: Prefix) -> None:
        prefix.users += 1
        self._touch(prefix)

    def leave(self, prefix: Prefix) -> None:
        prefix.users -= 1
        self._touch(prefix)
        self._prune(prefix)

    def save(self, prefix: Prefix, snapshot: Kept) -> None:
        prefix.snapshot = _retained(snapshot)
        self._touch(prefix)

    def discard_snapshot(self, prefix: Prefix) -> None:
        if prefix.snapshot:
            _release(prefix.snapshot)
            prefix.snapshot = None
            del self._evictable[prefix]
            self._prune(prefix)

    def evict(self) -> bool:
        """Drop the least recently used snapshot or last page, if there is any."""
        if not self._evictable:
            return False
        prefix = next(iter(self._evictable))
        if prefix.snapshot:
            self.discard_snapshot(prefix)
        else:
            del self._evictable[prefix]
            if self._is_idle_leaf(parent := self._remove(prefix)):
                self._evictable[parent] = None
                self._evictable.move_to_end(parent, last=False)
        return True

    def _touch(self, prefix: Prefix) -> None:
        self._evictable.pop(prefix, None)
        if prefix.snapshot if self._needs_snapshots else self._is_idle_leaf(prefix):
            self._evictable[prefix] = None

    def _prune(self, prefix: Prefix) -> None:
        """Pages that lead to no snapshot can never be used."""
        while self._needs_snapshots and not prefix.snapshot and self._is_idle_leaf(prefix):
            prefix = self._remove(prefix)

    def _is_idle_leaf(self, prefix: Prefix) -> bool:
        return prefix is not self.root and not prefix.children and not prefix.users

    def _remove(self, prefix: Prefix) -> Prefix:
        assert prefix.parent
        _release(prefix.pages)
        del prefix.parent.children[prefix.key]
        return prefix.parent


def _key(tokens: "array[int]", salt: bytes, before: Prefix) -> bytes:
    """The salt is in a first page's key, so each salt has a subtree of its own."""
    return (b"" if before.parent else salt) + tokens[before.length : before.length + PAGE].tobytes()


def _retained(kept: Kept) -> Kept:
    for pool, units in kept.items():
        pool.retain(units, held=False)
    return kept


def _release(kept: Kept) -> None:
    for pool, units in kept.items():
        pool.release(units, held=False)
