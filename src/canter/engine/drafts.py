"""From the plan of a draft network to a drafter that runs it beside the model, on the same threads."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from canter.cache import Cache, bytes_for, capacities_for, shares_for
from canter.devices.device import Device
from canter.devices.host import Host
from canter.devices.ledger import Account
from canter.engine.settings import EngineSettings, demand_of
from canter.graph.batch import PAGE
from canter.graph.state import StateLayout
from canter.lookahead.draft_model import DraftModel
from canter.lookahead.drafter import Drafter
from canter.lookahead.head import DraftHead
from canter.lookahead.network import Guesser, Network
from canter.runtime import Plan, Program, Runner, State, WeightStore

_CONTEXTS = 2  # that a draft model's cache has room for
_MEMORY_SHARE = 8  # and it takes at most one part in so many of the memory


@dataclass(frozen=True, kw_only=True)
class Draft:
    plan: Plan
    context: int
    drafter: Callable[[Network], Drafter]
    ids: NDArray[np.int32] | None = None  # the model's id for each of its logits, if they differ

    @property
    def is_head(self) -> bool:
        """A head reads the model's output "features" as its input "hidden"."""
        return bool(self.plan.graph.inputs)

    def joined(self, plan: Plan) -> Plan:
        """The model's plan, with what a head adds to its weights and to its pages."""
        if not self.is_head:
            return plan
        state = StateLayout.of(plan.graph, self.plan.graph)
        return replace(plan, formats={**self.plan.formats, **plan.formats}, state=state)

    def open_account(
        self, host: Host, device: Device, settings: EngineSettings, resources: ExitStack
    ) -> Account | None:
        """A draft model's cache has memory of its own, so that it never takes what the model's sequences need."""
        if self.is_head:
            return None
        layout, memory = self.plan.state, settings.cache_memory or settings.memory or device.available_memory()
        pools = sum(shares_for(layout)) if device.commits_reservations else 1
        cache_bytes = min(int(_CONTEXTS * bytes_for(layout, self.context) * pools), memory // _MEMORY_SHARE)
        usual = demand_of(self.plan, device, settings)
        demand = replace(usual, least_cache_bytes=0, cache_bytes=cache_bytes, committed_pools=pools)
        return resources.enter_context(host.account(demand, device.available_memory))

    def start(self, model: Runner, cache: Cache, store: WeightStore, account: Account | None) -> Drafter:
        """`cache` is the model's, and `account` is from `open_account`."""
        vocabulary = min(model.outputs["logits"].width, model.tokens)
        if account is None:
            program = Program(self.plan, store, model.state, model.context, model.max_rows + PAGE)
            guesser = Guesser(program, ahead=2, vocabulary=vocabulary, ids=self.ids)
            return self.drafter(DraftHead(guesser, model.outputs["features"], cache))
        state = State(self.plan.state, capacities_for(self.plan.state, account.budget), store)
        guesser = Guesser(Program(self.plan, store, state, self.context), ahead=1, vocabulary=vocabulary)
        own = account.holder = Cache(self.plan.state, account, state.release, prefixes=cache.shares_prefixes)
        return self.drafter(DraftModel(guesser, own))
