"""The state that a model keeps for each sequence, derived from its stateful ops."""

from collections.abc import Mapping
from dataclasses import dataclass

from canter.graph.batch import PAGE
from canter.graph.graph import Graph
from canter.graph.ops import Attention, Recurrent
from canter.graph.tensor import Tensor


@dataclass(frozen=True)
class StateLayout:
    """Attention layers with the same window share their pages, and all recurrent layers share one slot."""

    windows: tuple[int | None, ...]
    page_bytes: tuple[int, ...]  # for each window
    slot_bytes: int
    offsets: Mapping[Tensor, int]  # of each stateful tensor's part of a page or slot, in bytes
    short_length: int | None = None  # with LongRoPE, a sequence's state must be computed again once it is longer

    @property
    def unit_bytes(self) -> tuple[int, ...]:
        """For each pool: those of pages, and last that of slots."""
        return *self.page_bytes, self.slot_bytes

    @staticmethod
    def of(graph: Graph) -> "StateLayout":
        pages: dict[int | None, int] = {}
        offsets, slot_bytes, short_length = {}, 0, None
        for tensor in graph.tensors:
            if isinstance(op := tensor.op, Attention):
                offsets[tensor] = pages.get(op.window, 0)
                pages[op.window] = offsets[tensor] + 2 * PAGE * op.state_size
                short_length = short_length or (op.rope.short_length if op.rope else None)
            elif isinstance(op, Recurrent):
                offsets[tensor] = slot_bytes
                slot_bytes += 4 * op.state_size
        return StateLayout(tuple(pages), tuple(pages.values()), slot_bytes, offsets, short_length)
