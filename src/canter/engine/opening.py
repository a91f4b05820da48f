"""From a plan to an engine."""

import bisect
import logging
from contextlib import ExitStack, closing
from functools import partial

from canter.cache import Cache, bytes_for, capacities_for
from canter.decoding.limits import Limits
from canter.decoding.sampler import Sampler
from canter.devices.host import shared_host
from canter.engine.drafts import Draft
from canter.engine.engine import Engine
from canter.engine.residency import place_experts
from canter.engine.settings import EngineSettings, demand_of
from canter.errors import ResourceError
from canter.graph.batch import PAGE
from canter.graph.state import StateLayout
from canter.lookahead.drafter import Drafter
from canter.runtime import Plan, Program, Runner, State, WeightStore

logger = logging.getLogger(__name__)


def open_engine(plan: Plan, settings: EngineSettings, lookahead: Drafter | Draft | None = None) -> Engine:
    """For a plan with the output "logits"."""
    draft = lookahead if isinstance(lookahead, Draft) else None
    plan = draft.joined(plan) if draft else plan
    with ExitStack() as resources:
        host = resources.enter_context(shared_host(settings.device))
        device = resources.enter_context(host.device(settings.threads, settings.target))
        draft_account = draft.open_account(host, device, settings, resources) if draft else None
        demand = demand_of(plan, device, settings, experts_may_stay_on_disk=True)
        account = resources.enter_context(host.account(demand, device.available_memory))
        context = fit_context(plan.state, account.budget, settings)
        store = resources.enter_context(closing(WeightStore(device)))
        max_rows = place_experts(plan, store, account.expert_room)
        state = State(plan.state, capacities_for(plan.state, account.budget), store)
        program = Program(plan, store, state, context, max_rows)
        sampler = Sampler(program)
        runner = Runner(program, sampler.launches)
        cache = Cache(plan.state, account, state.release, prefixes=settings.prefix_cache)
        if isinstance(lookahead, Draft):
            lookahead = lookahead.start(runner, cache, store, draft_account, resources)
        return Engine(
            host=host,
            runner=runner,
            sampler=sampler,
            cache=cache,
            drafter=lookahead,
            limits=limits_of(runner, settings),
            resources=resources,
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


def limits_of(runner: Runner, settings: EngineSettings) -> Limits:
    vocabulary = runner.outputs["logits"].width
    return Limits(
        context=runner.context,
        vocabulary=vocabulary,
        readable=min(vocabulary, runner.tokens),
        short_of_memory=runner.context < settings.context,
        short_length=runner.state.layout.short_length,
        adapters=settings.adapters,
    )
