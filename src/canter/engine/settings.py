"""How an engine is to use its device, and what a model then asks of it."""

from dataclasses import dataclass

from canter.cache import bytes_for, shares_for
from canter.compiler import Target
from canter.devices.device import Device
from canter.devices.ledger import Demand
from canter.engine.residency import with_experts
from canter.graph.batch import PAGE
from canter.runtime import Plan
from canter.runtime.store import reads_files

_USUAL_TOKENS = 4096  # a server unloads other models before it leaves one with room for fewer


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
    adapters: tuple[str, ...] = ()  # the names of those that the plan's matrices carry


def demand_of(
    plan: Plan, device: Device, settings: EngineSettings, *, experts_may_stay_on_disk: bool = False
) -> Demand:
    footprint = plan.footprint
    demand = Demand(
        weight_bytes=footprint.weight_bytes + (0 if reads_files(device) else footprint.table_bytes),
        least_cache_bytes=bytes_for(plan.state, PAGE if settings.context_may_shrink else settings.context),
        usual_cache_bytes=bytes_for(plan.state, min(settings.context, _USUAL_TOKENS)),
        cache_bytes=settings.cache_memory,
        device_bytes=settings.memory,
        committed_pools=sum(shares_for(plan.state)) if device.commits_reservations else 0,
    )
    return with_experts(demand, plan, may_stay_on_disk=experts_may_stay_on_disk and reads_files(device))
