"""How a mixture whose experts stay on disk spends the memory that it gets for them."""

import logging
from dataclasses import replace

from canter.devices.ledger import Demand
from canter.graph.batch import MAX_ROWS
from canter.runtime import Plan, WeightStore
from canter.runtime.buffers import bytes_per_row
from canter.runtime.experts import expert_bytes, expert_stages, transit_bytes

# A step of a prompt reads nearly every expert, however many rows it has. Past this the arithmetic hides the reading.
MOST_PROMPT_ROWS = 4 * MAX_ROWS

logger = logging.getLogger(__name__)


def with_experts(demand: Demand, plan: Plan, *, may_stay_on_disk: bool) -> Demand:
    if not (stages := expert_stages(plan)):
        return demand
    least = transit_bytes(stages) if may_stay_on_disk else None
    return replace(demand, expert_bytes=expert_bytes(stages), least_expert_bytes=least)


def place_experts(plan: Plan, store: WeightStore, room: int | None) -> int:
    """Leave them on disk if they have only so much `room`. The result is the most rows that a step may then have."""
    if room is None:
        return MAX_ROWS
    stages, row_bytes = expert_stages(plan), bytes_per_row(plan.stages, plan.graph)
    # Longer steps may take a third of the room, but not where the logits of all their rows would be charged too.
    spare = 0 if store.device.commits_reservations else min(room // 3, room - transit_bytes(stages))
    more_rows = min(spare // row_bytes // MAX_ROWS * MAX_ROWS, MOST_PROMPT_ROWS - MAX_ROWS)
    logger.warning(
        "The experts take %.1f GB and have %.1f GB of memory, so they are read from disk as they are chosen.",
        expert_bytes(stages) / 1e9,
        room / 1e9,
    )
    store.leave_on_disk(stages, room - more_rows * row_bytes)
    return MAX_ROWS + more_rows
