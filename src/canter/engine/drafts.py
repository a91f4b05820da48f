"""From the plan of a draft network to a drafter that runs it beside the model, on the same threads."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from canter.cache import Cache, bytes_for, capacities_for, shares_for
from canter.devices.device import Device
from canter.devices.host import Host
from canter.devices.ledger import Account
from canter.engine.settings import EngineSettings, demand_of
from canter.graph.batch import PAGE
from canter.graph.graph import Graph
from canter.graph.ops import Linear, SharedAttention, linear
from canter.graph.state import StateLayout
from canter.kernels.panels import STRIP
from canter.lookahead.borrowing_head import BorrowingHead
from canter.lookahead.draft_model import DraftModel
from canter.lookahead.drafter import Drafter
from canter.lookahead.head import DraftHead
from canter.lookahead.network import Guesser, Network
from canter.runtime import Plan, Program, Runner, State, WeightStore
from canter.runtime.fusion import fuse

_CONTEXTS = 2  # that a draft model's cache has room for
_MEMORY_SHARE = 8  # and it takes at most one part in so many of the memory
LEAST_COMMON_TOKENS = 24_000
_COMMON_SHARE = 5  # one token in so many counts as common
_OUTPUT_SHARE = 5  # an output matrix is worth cutting if it is more than one part in so many of the weights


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

    @cached_property
    def plans(self) -> list[Plan]:
        """Where the output matrix is much of the network, also a plan that has only the commonest tokens' logits.

        Vocabularies list their tokens roughly by frequency, so those are the first.
        """
        logits, formats = self.plan.graph.outputs["logits"], self.plan.formats
        count = max(logits.width // _COMMON_SHARE, LEAST_COMMON_TOKENS) // STRIP * STRIP
        weight_bytes = self.plan.footprint.weight_bytes
        match logits.op:
            case Linear((matrix,), None, 1) if self.ids is None and 2 * count < logits.width:
                if _OUTPUT_SHARE * matrix.rows * formats[matrix].row_bytes(matrix.columns) > weight_bytes:
                    common = matrix.take(range(count))
                    # The other tensors stay the very same, since their state is found by them.
                    graph = Graph({**self.plan.graph.outputs, "logits": linear(logits.inputs[0], common)})
                    formats = {**formats, common: formats[matrix]}
                    short = replace(self.plan, graph=graph, formats=formats, stages=tuple(fuse(graph, formats)))
                    return [replace(self.plan, formats=formats), short]
        return [self.plan]

    @property
    def borrows(self) -> bool:
        """Whether it is a head that reads the model's keys."""
        return self.is_head and any(isinstance(tensor.op, SharedAttention) for tensor in self.plan.graph.tensors)

    def joined(self, plan: Plan) -> Plan:
        """The model's plan, with what a head adds to its weights and to its pages."""
        if not self.is_head:
            return plan
        state = StateLayout.of(plan.graph, self.plan.graph)
        return replace(plan, formats={**self.plans[0].formats, **plan.formats}, state=state)

    def open_account(
        self, host: Host, device: Device, settings: EngineSettings, resources: ExitStack
    ) -> Account | None:
        """A draft model's cache has memory of its own, so that it never takes what the model's sequences need."""
        if self.is_head:
            return None
        layout, memory = self.plan.state, settings.cache_memory or settings.memory or device.available_memory()
        pools = sum(shares_for(layout)) if device.commits_reservations else 1
        cache_bytes = min(int(_CONTEXTS * bytes_for(layout, self.context) * pools), memory // _MEMORY_SHARE)
        usual = demand_of(self.plans[0], device, settings)
        demand = replace(usual, least_cache_bytes=0, cache_bytes=cache_bytes, committed_pools=pools)
        return resources.enter_context(host.account(demand, device.available_memory))

    def start(
        self, model: Runner, cache: Cache, store: WeightStore, account: Account | None, resources: ExitStack
    ) -> Drafter:
        """`cache` is the model's, and `account` is from `open_account`."""
        vocabulary = min(model.outputs["logits"].width, model.tokens)
        if self.borrows:
            programs = [Program(plan, store, model.state, model.context) for plan in self.plans]
            guesser = Guesser(programs, ahead=1, vocabulary=vocabulary)
            return self.drafter(BorrowingHead(guesser, model.outputs["features"], cache))
        if account is None:
            programs = [Program(plan, store, model.state, model.context, model.max_rows + PAGE) for plan in self.plans]
            guesser = Guesser(programs, ahead=2, vocabulary=vocabulary, ids=self.ids)
            return self.drafter(DraftHead(guesser, model.outputs["features"], cache))
        state = State(self.plan.state, capacities_for(self.plan.state, account.budget), store)
        programs = [Program(plan, store, state, self.context) for plan in self.plans]
        guesser = Guesser(programs, ahead=1, vocabulary=vocabulary)
        own = account.holder = Cache(self.plan.state, account, state.release, prefixes=cache.shares_prefixes)
        resources.callback(own.clear)  # its prefixes would keep the device, with all the weights
        return self.drafter(DraftModel(guesser, own))
