"""The one count of a device's memory, for all the models on it."""

import math
from dataclasses import dataclass
from typing import Protocol

from canter.errors import ResourceError

LEAST_IDLE_BYTES = 256 << 20
WORKING_BYTES = 320 << 20  # what the tokenizer, the compiler and a step's buffers take after memory is measured
_LEAST_RESIDENT_SHARE = 0.9  # of the memory that a model whose experts are on disk would have alone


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
    usual_cache_bytes: int = 0  # with less than this, it is crowded
    cache_bytes: int | None = None  # a cap of the user's, in place of the default
    device_bytes: int | None = None  # all that may be used, by the user's word, in place of what is measured
    committed_pools: float = 0  # of the cache, in budgets, if each takes all its memory as it is made
    expert_bytes: int = 0  # the part of the weights that is a mixture's experts
    least_expert_bytes: int | None = None  # what those need if they stay on disk; `None` where they cannot


@dataclass(eq=False)
class Account:
    """One model's part of a ledger."""

    ledger: "Ledger"
    demand: Demand
    budget: int  # the most that its cache may ever use
    holder: Holder | None = None  # once the model is loaded
    expert_room: int | None = None  # the memory that its experts get, if they stay on disk

    @property
    def weight_bytes(self) -> int:
        """In memory."""
        return _weight_bytes(self.demand, self.expert_room)

    @property
    def idle_budget(self) -> int:
        """The part of the budget that prefixes may keep while nothing is using them."""
        if self.demand.cache_bytes is not None:
            return self.budget
        return min(self.budget, max(self.weight_bytes, LEAST_IDLE_BYTES))

    @property
    def usual_bytes(self) -> int:
        return min(self.budget, max(self.demand.least_cache_bytes, self.demand.usual_cache_bytes))

    @property
    def fixed_bytes(self) -> int:
        return _loaded_bytes(self.demand, self.expert_room) + int(self.demand.committed_pools * self.budget)

    def ceiling(self) -> int:
        """The most that its cache may hold while the other models are idle."""
        return self.budget if self.demand.committed_pools else min(self.budget, self.ledger.cache_room)

    def allowance(self) -> int:
        """The most that its cache may hold now."""
        held = sum(holder.held_bytes for holder in self.ledger.sharing() if holder is not self.holder)
        return self.budget if self.demand.committed_pools else min(self.budget, self.ledger.cache_room - held)


class Ledger:
    """Weights are charged as they are loaded. The models' caches share what is left, and are charged as they grow.

    One thread at a time may use it, and the caches that it counts.
    """

    def __init__(self) -> None:
        self.cache_room = 0
        self._accounts: list[Account] = []
        self._measured = 0

    def open(self, demand: Demand, available: int, *, others_may_leave: bool = False) -> Account:
        """`available` is what the system says is free, of which the open accounts' memory is no part.

        If `others_may_leave`, its budget is what it would be alone, so that its context does not depend on them.
        """
        measured = self._measure(available)
        account = self._terms(demand, measured)
        if others_may_leave and not demand.committed_pools:
            account.budget = Ledger()._terms(demand, measured).budget
        self._accounts.append(account)
        self._measured = measured
        self._balance()
        return account

    def is_crowded(self, demand: Demand, available: int) -> bool:
        """Whether a newcomer, or a model that is here, would be short of memory that it has when it is alone."""
        measured = self._measure(available)
        try:
            alone = Ledger()._terms(demand, measured)
        except ResourceError:
            return False
        try:
            shared = self._terms(demand, measured)
        except ResourceError:
            return True
        if shared.weight_bytes < alone.weight_bytes * (1 if alone.expert_room is None else _LEAST_RESIDENT_SHARE):
            return True
        sharing = [each for each in self._accounts if not each.demand.committed_pools]
        if shared.budget < alone.usual_bytes:
            return True
        room = _default_room(self._spare(measured, demand) - shared.fixed_bytes)
        return any(room < each.usual_bytes for each in sharing)

    def _measure(self, available: int) -> int:
        loaded = sum(account.fixed_bytes for account in self._accounts if account.holder)
        return available + loaded + sum(holder.used_bytes for holder in self.sharing())

    def _terms(self, demand: Demand, measured: int) -> Account:
        """The account that a newcomer would get."""
        spare = self._spare(measured, demand)
        promised = sum(each.demand.least_cache_bytes for each in self._accounts if not each.demand.committed_pools)
        free = spare - max(promised, sum(holder.held_bytes for holder in self.sharing()))
        expert_room = _expert_room(demand, free)
        if (needed := _loaded_bytes(demand, expert_room)) > free:
            raise ResourceError(
                f"the weights need {needed / 1e9:.1f} GB{_about_experts(demand, expert_room)}, and"
                f" {max(free, 0) / 1e9:.1f} GB is free: try a smaller model or GGUF, or --quantize q4_0 for float"
                " weights; --memory SIZE overrules the measurement"
            )
        spare -= needed
        budget = _default_room(spare) if demand.cache_bytes is None else min(demand.cache_bytes, spare)
        account = Account(self, demand, int(budget / max(demand.committed_pools, 1)))
        account.expert_room = expert_room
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


def _expert_room(demand: Demand, free: int) -> int | None:
    """Experts are all in memory if that leaves enough to work with. Otherwise they get most of what is left."""
    if demand.least_expert_bytes is None or demand.least_expert_bytes >= demand.expert_bytes:
        return None
    left = free - (demand.weight_bytes - demand.expert_bytes) - _working_bytes(demand)
    if _default_room(left - demand.expert_bytes) >= max(demand.least_cache_bytes, left // 48):
        return None
    cache = left // 9 if demand.cache_bytes is None else min(demand.cache_bytes, left // 2)
    cache = max(cache, math.ceil(demand.least_cache_bytes * max(demand.committed_pools, 1)))
    room = left - (cache + 1) * 3 // 2  # so that `_default_room` of the rest is the cache
    if room < demand.least_expert_bytes and demand.weight_bytes <= free:
        return None  # they are so small that the disk would not help
    return min(max(room, demand.least_expert_bytes), demand.expert_bytes)


def _weight_bytes(demand: Demand, expert_room: int | None) -> int:
    return demand.weight_bytes if expert_room is None else demand.weight_bytes - demand.expert_bytes + expert_room


def _loaded_bytes(demand: Demand, expert_room: int | None) -> int:
    """Experts on disk leave no memory over, so what the process works with has to be counted too."""
    return _weight_bytes(demand, expert_room) + (0 if expert_room is None else _working_bytes(demand))


def _working_bytes(demand: Demand) -> int:
    return 0 if demand.device_bytes else WORKING_BYTES


def _about_experts(demand: Demand, expert_room: int | None) -> str:
    if expert_room is not None:
        return " even with the experts on disk"
    if demand.expert_bytes and demand.least_expert_bytes is None:
        return " (experts cannot stay on disk with a GPU, with tensor parallelism or in a draft model)"
    return ""


def _default_room(spare: int) -> int:
    """A third is left for working buffers, and for the rest of the machine."""
    return spare * 2 // 3
