"""The memory that holds sequences' keys, values and recurrent state. Who has which part is the cache's business."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from canter.devices.device import Launch
from canter.graph.batch import MAX_ROWS, Move
from canter.graph.ops import Attention, Paged
from canter.graph.sparse import ChooseBlocks, SparseAttention
from canter.graph.state import StateLayout
from canter.kernels.pages import Heads, move_keys
from canter.runtime.store import WeightStore

_MOVE_WORDS = len(Move._fields)


class State:
    """A pool of pages for each window of the layout, one of slots and one of updates, with `capacities` units in each.

    Keys that must move do so in the first stage of the next step, which spares them a native call of their own.
    """

    def __init__(self, layout: StateLayout, capacities: Sequence[int], store: WeightStore) -> None:
        self.layout, self.capacities = layout, tuple(capacities)
        self.moving = False
        self._device = device = store.device
        self._pools = [device.reserve(count * size) for count, size in zip(capacities, layout.unit_bytes, strict=True)]
        self.addresses = [pool.address for pool in self._pools]

        # For each window: the number of moves, and then the moves.
        self._moves = [device.share(8 + 8 * _MOVE_WORDS * MAX_ROWS) for _ in layout.windows]
        self._move_words = [moves.bytes.view(np.int64) for moves in self._moves]
        layers = defaultdict(list)
        for tensor, offset in layout.offsets.items():
            if isinstance(tensor.op, Paged):
                layers[self.heads(tensor.op)].append(offset)
        self.launches = []
        for heads, offsets in layers.items():
            moves, pool = self._moves[heads.table].address, self.addresses[heads.table]
            arguments = [moves, moves + 8, pool, store.vector(offsets, np.int64), len(offsets)]
            self.launches.append(Launch(move_keys(heads=heads), arguments))

    def heads(self, op: Paged) -> Heads:
        table = self.layout.windows.index(op.window)
        pages = self.layout.page_bytes[table], table
        if isinstance(op, ChooseBlocks):  # one head of keys, with no values of its own
            return Heads(op.heads, 1, op.head_size, op.head_size, *pages, whole_keys=True)
        assert isinstance(op, Attention)
        return Heads(op.heads, op.kv_heads, op.head_size, op.latent, *pages, isinstance(op, SparseAttention))

    def move(self, moves: Sequence[Sequence[Move]]) -> None:
        """For each window, the accepted guesses that are not yet where their positions belong."""
        for words, each in zip(self._move_words, moves, strict=True):
            start = 1 + _MOVE_WORDS * words[0]
            words[start : start + _MOVE_WORDS * len(each)] = [word for move in each for word in move]
            words[0] += len(each)
        self.moving = True

    def moved(self) -> None:
        """The `launches` have run."""
        for words in self._move_words:
            words[0] = 0
        self.moving = False

    def release(self, pool: int, unit: int) -> None:
        """Give a unit's memory back to the system."""
        if self.moving:  # it may hold keys that have yet to move to a page that is kept
            self._move_now()
            self.moved()
        size = self.layout.unit_bytes[pool]
        self._pools[pool].release(unit * size, size)

    @cached_property
    def _move_now(self) -> Callable[[], None]:
        return self._device.bind(self.launches)
