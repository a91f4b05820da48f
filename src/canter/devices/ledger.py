"""The one count of a device's memory, for all the models on it."""

from dataclasses import dataclass
from typing import Protocol

from canter.errors import ResourceError

LEAST_IDLE_BYTES = 256 << 20


class Holder(Protocol):
    """A cache, as the ledger sees it."""

    @property
    def held_bytes(self) -> int:
        """By running sequences."""

    @property
    def used_bytes(self) -> int:
        """By those, and by prefixes that are kept for later."""

    def evict(self) -> bool:
        """Drop a little of what is kept for later, if there is any."""


@dataclass(frozen=True)
class Demand:
    """What a model asks of a device."""

    weight_bytes: int
    least_cache_bytes: int = 0  # which no later model may take from it
    cache_bytes: int | None = None  # a cap of the user's, in place of the default
    device_bytes: int | None = None  # all that may be used, by the user's word, in place of what is measured
    committed_pools: float = 0  # of the cache, in budgets, if each takes all its memory as it is made


@dataclass(eq=False)
class Account:
    """One model's part of a ledger."""

    ledger: "Ledger"
    demand: Demand
    budget: int  # the most that its cache may ever use
    holder: Holder | None = None  # once the model is loaded

    @property
    def idle_budget(self) -> int:
        """The part of the budget that prefixes may keep while nothing is using them."""
        if self.demand.cache_bytes is not None:
            return self.budget
        return min(self.budget, max(self.demand.weight_bytes, LEAST_IDLE_BYTES))

    @property
    def fixed_bytes(self) -> int:
        return self.demand.weight_bytes + int(self.demand.committed_pools * self.budget)

    def ceiling(self) -> int:
        """The most that its cache may hold while the other models are idle."""
        return self.budget if self.demand.committed_pools else min(self.budget, self.ledger.cache_room)

    def allowance(self) -> int:
        """The most that its cache may hold now."""
        held = sum(holder.held_bytes for holder in self.ledger.sharing() if holder is not self.holder)
        return self.budget if self.demand.committed_pools else min(self.budget, self.ledger.cache_room - held)


class Ledger:
    """Weights are charged in full. The models' caches share what is left, and are charged as they grow.

    One thread at a time may use it, and the caches that it counts.
    """

    def __init__(self) -> None:
        self.cache_room = 0
        self._accounts: list[Account] = []
        self._measured = 0

    def open(self, demand: Demand, available: int) -> Account:
        """`available` is what the system says is free, of which the open accounts' memory is no part."""
        loaded = sum(account.fixed_bytes for account in self._accounts if account.holder)
        measured = available + loaded + sum(holder.used_bytes for holder in self.sharing())
        spare = self._spare(measured, demand)
        promised = sum(each.demand.least_cache_bytes for each in self._accounts if not each.demand.committed_pools)
        free = spare - max(promised, sum(holder.held_bytes for holder in self.sharing()))
        if demand.weight_bytes > free:
            raise ResourceError(
                f"the weights need {demand.weight_bytes / 1e9:.1f} GB, and {max(free, 0) / 1e9:.1f} GB is free: try a"
                " smaller model or GGUF, or --quantize q4_0 for float weights; --memory SIZE overrules the measurement"
            )
        spare -= demand.weight_bytes
        budget = _default_room(spare) if demand.cache_bytes is None else min(demand.cache_bytes, spare)
        account = Account(self, demand, int(budget / max(demand.committed_pools, 1)))
        self._accounts.append(account)
        self._measured = measured
        self._balance()
        return account

    def close(self, account: Account) -> None:
        self._accounts.remove(account)
        account.holder = None
        self._balance()

    def sharing(self) -> list[Holder]:
        """The caches that draw on the common room."""
        return [each.holder for each in self._accounts if each.holder and not each.demand.committed_pools]

    def make_room(self, needed: int) -> None:
        """Drop idle prefixes until the caches can take so many more bytes. Whichever keeps most gives first."""
        holders = self.sharing()
        while sum(holder.used_bytes for holder in holders) + needed > self.cache_room:
            fullest_first = sorted(holders, key=lambda holder: holder.held_bytes - holder.used_bytes)
            if not any(holder.evict() for holder in fullest_first):
                return

    def _spare(self, measured: int, *newcomers: Demand) -> int:
        demands = [*(account.demand for account in self._accounts), *newcomers]
        total = min((demand.device_bytes for demand in demands if demand.device_bytes), default=measured)
        return total - sum(account.fixed_bytes for account in self._accounts)

    def _balance(self) -> None:
        spare = self._spare(self._measured)
        asked = sum(each.demand.cache_bytes or each.demand.least_cache_bytes for each in self._accounts)
        self.cache_room = min(max(_default_room(spare), asked), spare)
        self.make_room(0)


def _default_room(spare: int) -> int:
    """A third is left for working buffers, and for the rest of the machine."""
    return spare * 2 // 3
