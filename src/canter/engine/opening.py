"""From a plan to an engine."""

import bisect
import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from canter.cache import Cache, bytes_for, capacities_for, shares_for
from canter.compiler import Target
from canter.decoding.limits import Limits
from canter.decoding.sampler import Sampler
from canter.devices.device import Device
from canter.devices.host import Host, shared_host
from canter.devices.ledger import Account, Demand
from canter.engine.engine import Engine
from canter.errors import ResourceError
from canter.graph.batch import PAGE
from canter.graph.state import StateLayout
from canter.lookahead.drafter import Drafter
from canter.runtime import Plan, Program, Runner, State, WeightStore
from canter.runtime.store import reads_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    context: int
    context_may_shrink: bool = False  # to fit the memory, since the user did not ask for it
    device: str = "cpu"
    threads: int | None = None
    target: Target | None = None
    prefix_cache: bool = True
    cache_memory: int | None = None
    memory: int | None = None


def open_engine(plan: Plan, settings: EngineSettings, drafter: Drafter | None = None) -> Engine:
    """For a plan with the output "logits"."""
    with ExitStack() as resources:
        host = resources.enter_context(shared_host(settings.device))
        device = resources.enter_context(host.device(settings.threads, settings.target))
        account = resources.enter_context(host.account(demand_of(plan, device, settings), device.available_memory))
        context = fit_context(plan.state, account.budget, settings)
        store = WeightStore(device)
        state = State(plan.state, capacities_for(plan.state, account.budget), store)
        program = Program(plan, store, state, context)
        sampler = Sampler(program)
        return start_engine(host, Runner(program, sampler.launches), sampler, account, settings, drafter, resources)


def demand_of(plan: Plan, device: Device, settings: EngineSettings) -> Demand:
    footprint = plan.footprint
    return Demand(
        weight_bytes=footprint.weight_bytes + (0 if reads_files(device) else footprint.table_bytes),
        least_cache_bytes=bytes_for(plan.state, PAGE if settings.context_may_shrink else settings.context),
        cache_bytes=settings.cache_memory,
        device_bytes=settings.memory,
        committed_pools=sum(shares_for(plan.state)) if device.commits_reservations else 0,
    )


def fit_context(layout: StateLayout, budget: int, settings: EngineSettings) -> int:
    """The longest sequence that a cache of `budget` bytes holds, up to the context that the settings give."""
    asked = settings.context
    context = bisect.bisect_right(range(1, asked + 1), budget, key=partial(bytes_for, layout))
    if context == asked:
        return context
    needed = f"a context of {asked:,} tokens needs {bytes_for(layout, asked):,} bytes of cache, which has {budget:,}"
    if context < PAGE:
        raise ResourceError(f"{needed}; this model needs at least {bytes_for(layout, min(asked, PAGE)):,}")
    if not settings.context_may_shrink:
        raise ResourceError(f"{needed}: ask for a context of at most {context:,}, or give more cache_memory")
    logger.warning("The context is %s tokens, since %s. cache_memory sets that.", f"{context:,}", needed)
    return context


def start_engine(
    host: Host,
    runner: Runner,
    sampler: Sampler,
    account: Account,
    settings: EngineSettings,
    drafter: Drafter | None,
    resources: ExitStack,
) -> Engine:
    """Give a runner a cache, and its turns on the host."""
    layout, vocabulary = runner.state.layout, runner.outputs["logits"].width
    limits = Limits(
        context=runner.context,
        vocabulary=vocabulary,
        readable=min(vocabulary, runner.tokens),
        short_of_memory=runner.context < settings.context,
        short_length=layout.short_length,
    )
    cache = Cache(layout, account, runner.state.release, prefixes=settings.prefix_cache)
    return Engine(
        host=host, runner=runner, sampler=sampler, cache=cache, drafter=drafter, limits=limits, resources=resources
    )
