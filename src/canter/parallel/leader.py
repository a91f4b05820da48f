"""Rank 0, which schedules, samples and keeps the cache's books. The others only run the batches that it sends."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from canter.cache import Cache, capacities_for
from canter.decoding.sampler import Sampler
from canter.devices.device import Launch
from canter.devices.host import shared_host
from canter.engine import Draft, Engine, EngineSettings
from canter.engine.opening import fit_context, limits_of
from canter.errors import CanterError, ModelError, UnsupportedError
from canter.graph.batch import Move, Segment
from canter.graph.graph import Graph
from canter.graph.state import StateLayout
from canter.lookahead.drafter import Drafter
from canter.parallel.program import RankProgram, gathers_of
from canter.parallel.ranks import Ranks
from canter.parallel.shares import CLOSE, Open, Share, open_account, open_device
from canter.runtime import Program, Runner, State, WeightStore


@dataclass(frozen=True)
class Split:
    """How a model lies over the ranks."""

    weight_bytes: Sequence[int]  # of each rank
    gathered_bytes: Sequence[int]  # of a row, in each of a step's exchanges


def open_split_engine(
    trace: Callable[[], Graph],
    quantize: str | None,
    ranks: Ranks,
    settings: EngineSettings,
    lookahead: Drafter | Draft | None,
) -> tuple[Engine, Split]:
    """Every rank calls `trace`, so it must pickle. The engine's `weight_bytes` are this rank's alone.

    A draft network is not split: this rank runs all of it.
    """
    draft = lookahead if isinstance(lookahead, Draft) else None
    if settings.device != "cpu":
        raise UnsupportedError("tensor parallelism runs on the CPU only")
    if draft and draft.borrows:
        raise UnsupportedError("with tensor parallelism, no rank has all the keys that this draft head reads")
    if not ranks.in_use.acquire(blocking=False):
        raise UnsupportedError("the ranks hold one model at a time: close the other one first")
    with ExitStack() as resources:
        resources.callback(ranks.in_use.release)
        resources.callback(ranks.order, CLOSE)
        ranks.order(order := Open(trace, quantize, settings), answered=True)
        host = resources.enter_context(shared_host("cpu"))
        own_plan, device = order.plan(ranks), resources.enter_context(open_device(host, ranks, settings))
        plan = draft.joined(own_plan) if draft else own_plan
        if plan.state.windows != own_plan.state.windows:
            raise UnsupportedError("with tensor parallelism, a draft head's window must be one of the model's")
        draft_account = draft.open_account(host, device, settings, resources) if draft else None
        account = resources.enter_context(open_account(host, ranks, plan, device, settings))
        shares = [Share.of(own_plan, account)._replace(unit_bytes=plan.state.unit_bytes), *_answers(ranks)]
        account.budget = _common_budget(shares)
        context = fit_context(plan.state, account.budget, settings)

        # The pools have as many units on every rank, so a page or slot has the same number on all.
        capacities = capacities_for(plan.state, account.budget)
        ranks.order((context, capacities), answered=True)
        store = WeightStore(device)
        program = RankProgram(plan, store, _LeadingState(plan.state, capacities, store, ranks), context, ranks)
        sampler = Sampler(program)
        runner = _LeadingRunner(program, sampler.launches, ranks)
        _answers(ranks)
        split = Split(
            weight_bytes=[share.weight_bytes for share in shares],
            gathered_bytes=[4 * op.parts * sum(op.widths) for op in gathers_of(plan)],
        )
        cache = Cache(plan.state, account, runner.state.release, prefixes=settings.prefix_cache)
        if isinstance(lookahead, Draft):
            lookahead = lookahead.start(runner, cache, store, draft_account, resources)
        engine = Engine(
            host=host,
            runner=runner,
            sampler=sampler,
            cache=cache,
            drafter=lookahead,
            limits=limits_of(runner, settings),
            resources=resources,
        )
        return engine, split


def _common_budget(shares: list[Share]) -> int:
    """The books count rank 0's bytes, which may stand for more on another rank."""
    own, budgets = shares[0], []
    for rank, share in enumerate(shares):
        if share.outline != own.outline:
            raise ModelError(f"rank {rank} has another model than rank 0 under the same name")
        ratios = [ours / theirs for ours, theirs in zip(own.unit_bytes, share.unit_bytes, strict=True) if theirs]
        budgets.append(int(share.budget * min(ratios, default=1)))
    return min(budgets)


def _answers(ranks: Ranks) -> list[Any]:
    answers = ranks.answers()
    for rank, answer in enumerate(answers, 1):
        if isinstance(answer, CanterError):
            raise type(answer)(f"on rank {rank}, {answer}")
    return answers


class _LeadingRunner(Runner):
    def __init__(self, program: Program, tail: Sequence[Launch], ranks: Ranks) -> None:
        super().__init__(program, tail)
        self._ranks = ranks

    def write(self, segments: Sequence[Segment]) -> None:
        super().write(segments)  # first, so that the others never start on a batch that this rank refuses
        self._ranks.order(("step", segments))


class _LeadingState(State):
    def __init__(self, layout: StateLayout, capacities: Sequence[int], store: WeightStore, ranks: Ranks) -> None:
        super().__init__(layout, capacities, store)
        self._ranks = ranks

    def move(self, moves: Sequence[Sequence[Move]]) -> None:
        self._ranks.order(("move", moves))
        super().move(moves)

    def release(self, pool: int, unit: int) -> None:
        self._ranks.order(("release", pool, unit))
        super().release(pool, unit)
