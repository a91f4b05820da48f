"""Counted references to equal units of memory."""

from collections import Counter
from collections.abc import Callable, Iterable

SPARE_BYTES = 32 << 20  # of free units that stay resident, to spare the next sequence its page faults


class Pool:
    """A unit is held by running sequences, kept by the prefix cache, both, or free."""

    def __init__(self, unit_bytes: int, give_back: Callable[[int], None]) -> None:
        """`give_back` returns a free unit's memory to the system."""
        self.unit_bytes, self._give_back = unit_bytes, give_back
        self._held: Counter[int] = Counter()
        self._references: Counter[int] = Counter()
        self._spare: list[int] = []
        self._returned: list[int] = []  # free units whose memory went back to the system

    @property
    def held_bytes(self) -> int:
        return len(self._held) * self.unit_bytes

    @property
    def used_bytes(self) -> int:
        return len(self._references) * self.unit_bytes

    def take(self) -> int:
        """A free unit, now held. The caller has made sure of the budget."""
        free = self._spare or self._returned
        unit = free.pop() if free else len(self._references)
        self._held[unit] = self._references[unit] = 1
        return unit

    def is_shared(self, unit: int) -> bool:
        return self._references[unit] > 1

    def retain(self, units: Iterable[int], *, held: bool) -> None:
        for unit in units:
            self._references[unit] += 1
            if held:
                self._held[unit] += 1

    def release(self, units: Iterable[int], *, held: bool) -> None:
        for unit in units:
            if held:
                _decrement(self._held, unit)
            if _decrement(self._references, unit):
                continue
            if len(self._spare) < 8 or len(self._spare) * self.unit_bytes < SPARE_BYTES:
                self._spare.append(unit)
            else:
                self._returned.append(unit)
                self._give_back(unit)

    def close(self) -> None:
        """The memory is about to go as a whole, and nothing here may keep it."""
        self._give_back = lambda unit: None


def _decrement(counts: Counter[int], unit: int) -> int:
    left = counts.pop(unit) - 1
    if left:
        counts[unit] = left
    return left
