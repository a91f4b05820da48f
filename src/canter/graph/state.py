"""The state that a model keeps for each sequence, derived from its stateful ops."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from canter.errors import ModelError
from canter.graph.batch import PAGE
from canter.graph.graph import Graph
from canter.graph.ops import Attention, Paged, Recurrent, SharedAttention
from canter.graph.tensor import Tensor


@dataclass(frozen=True)
class StateLayout:
    """Attention layers with the same window share their pages, and all recurrent layers share one slot."""

    windows: tuple[int | None, ...]
    page_bytes: tuple[int, ...]  # for each window
    slot_bytes: int
    offsets: Mapping[Tensor, int]  # of each stateful tensor's part of a page or slot, in bytes
    short_length: int | None = None  # with LongRoPE, a sequence's state must be computed again once it is longer
    update_bytes: int = 0  # what a guess leaves in place of a slot
    update_offsets: Mapping[Tensor, int] = field(default_factory=dict)

    @property
    def unit_bytes(self) -> tuple[int, ...]:
        """For each pool: those of pages, then that of slots and that of updates."""
        return *self.page_bytes, self.slot_bytes, self.update_bytes

    def keeper(self, tensor: Tensor) -> Tensor:
        """The layer whose keys and values an attention layer reads: itself, unless it shares another's."""
        if not isinstance(op := tensor.op, SharedAttention):
            return tensor
        needed = op.name, op.kv_heads, op.head_size, op.window, None
        for other in self.offsets:
            own = other.op
            if isinstance(own, Attention) and (own.name, own.kv_heads, own.head_size, own.window, own.latent) == needed:
                return other
        raise ModelError(
            f"a layer reads the keys of {op.name}, but the model has no such layer with {op.kv_heads} KV heads of "
            f"{op.head_size} and a window of {op.window}"
        )

    @staticmethod
    def of(*graphs: Graph) -> "StateLayout":
        """Programs of these graphs, which are those of their plans, may share one `State`.

        A graph's layers and new windows come after those of the graphs before it, which keep their places.
        """
        pages: dict[int | None, int] = {}
        offsets, slot_bytes, short_length = {}, 0, None
        update_offsets, update_bytes = {}, 0
        for tensor in (tensor for graph in graphs for tensor in graph.tensors):
            if isinstance(op := tensor.op, Paged) and not isinstance(op, SharedAttention):
                offsets[tensor] = pages.get(op.window, 0)
                pages[op.window] = offsets[tensor] + 2 * PAGE * op.state_size
                short_length = short_length or (op.rope.short_length if op.rope else None)
            elif isinstance(op, Recurrent):
                offsets[tensor], update_offsets[tensor] = slot_bytes, update_bytes
                slot_bytes += 4 * op.state_size
                update_bytes += 4 * op.update_size
        return StateLayout(
            tuple(pages), tuple(pages.values()), slot_bytes, offsets, short_length, update_bytes, update_offsets
        )
