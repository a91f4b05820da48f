"""One rank's share of a model, which every rank opens alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from canter.devices.device import Device
from canter.devices.host import Host
from canter.devices.ledger import Account
from canter.engine import EngineSettings
from canter.engine.settings import demand_of
from canter.graph.graph import Graph
from canter.parallel.program import gathers_of
from canter.parallel.ranks import Ranks
from canter.parallel.sharding import shard
from canter.runtime import Plan
from canter.runtime.plan import choose_formats
from canter.runtime.rewrite import narrow_early

CLOSE = "close"  # the last order for a model


class Open(NamedTuple):
    """The first order for a model, which is answered with a `Share`."""

    trace: Callable[[], Graph]
    quantize: str | None
    settings: EngineSettings

    def plan(self, ranks: Ranks) -> Plan:
        return plan_share(self.trace(), self.quantize, ranks.rank, ranks.size)


class Share(NamedTuple):
    weight_bytes: int
    unit_bytes: tuple[int, ...]  # of each pool
    budget: int
    outline: object  # what is the same on all ranks that have the same model

    @staticmethod
    def of(plan: Plan, account: Account) -> "Share":
        outline = gathers_of(plan), {(weight.name, format.name) for weight, format in plan.formats.items()}
        return Share(plan.footprint.weight_bytes, plan.state.unit_bytes, account.budget, outline)


def plan_share(graph: Graph, quantize: str | None, rank: int, ranks: int) -> Plan:
    if ranks == 1:
        return Plan.of(graph, quantize)
    return Plan.fusing(*shard(narrow_early(graph), choose_formats(graph, quantize), rank, ranks))


@contextmanager
def open_device(host: Host, ranks: Ranks, settings: EngineSettings) -> Iterator[Device]:
    """The ranks on one machine divide its cores."""
    with host.device(settings.threads or ranks.cores()) as device:
        yield device


@contextmanager
def open_account(host: Host, ranks: Ranks, plan: Plan, device: Device, settings: EngineSettings) -> Iterator[Account]:
    """And its memory."""
    with host.account(
        demand_of(plan, device, settings), lambda: device.available_memory() // ranks.on_machine
    ) as account:
        yield account
