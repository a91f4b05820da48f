"""The launches of a model's attention layers, and the work that the layers share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from canter.devices.device import Device, Launch, Memory
from canter.graph.batch import MAX_ROWS
from canter.graph.ops import Attention, Rope
from canter.graph.state import StateLayout, StateMemory
from canter.graph.tensor import Tensor
from canter.kernels import attention, pages
from canter.kernels.attention import MAX_PARTIALS, TRAILER, Partials, Work
from canter.kernels.epilogue import Epilogue
from canter.kernels.nests import nests_for
from canter.kernels.pages import Heads, Move
from canter.runtime.inputs import Inputs
from canter.runtime.weights import Weights


class AttentionLayers:
    def __init__(
        self, layout: StateLayout, memory: StateMemory, inputs: Inputs, weights: Weights, device: Device
    ) -> None:
        self._layout, self._memory, self._inputs, self._weights, self._device = layout, memory, inputs, weights, device
        self._shared: dict[Hashable, Memory] = {}
        self._nests = nests_for(device.target)
        self.preparations: list[Launch] = []  # to run once a step, before any layer
        self._moves = [device.share(8 + 8 * len(Move._fields) * MAX_ROWS) for _ in layout.windows]
        offsets = defaultdict(list)
        for tensor, offset in layout.offsets.items():
            if isinstance(tensor.op, Attention):
                offsets[self._heads(tensor.op)].append(offset)
        self._move = device.bind([self._move_launch(heads, each) for heads, each in offsets.items()])

    def launches(
        self, tensor: Tensor, op: Attention, inputs: list[int], epilogue: Epilogue, buffers: list[int]
    ) -> Iterator[Launch]:
        heads, step = self._heads(op), self._inputs
        paging = [
            step.count,
            step.rows,
            step.tables,
            self._memory.pages[heads.table].address + self._layout.offsets[tensor],
        ]
        queries = self._buffer(("queries", op.heads, op.head_size), 4 * MAX_ROWS * op.heads * op.head_size)
        results = self._buffer(
            ("results", op.heads, op.head_size), 4 * MAX_PARTIALS * op.heads * (op.head_size + TRAILER)
        )
        work_count, work, partials = self._plan(heads, op.window)
        inputs = inputs + inputs[2:] if op.latent else inputs  # the keys stand in for the values
        half = len(op.rope.frequencies) if op.rope else 0
        yield Launch(
            pages.store_keys(heads=heads, half=half, scale=op.scale), [*paging, self._angles(op.rope), queries, *inputs]
        )
        yield Launch(
            attention.attend(tiling=self._nests.tiling, heads=heads, window=op.window, softcap=op.softcap),
            [work_count, work, *paging, queries, results],
        )
        yield Launch(
            self._nests.finish_attention(heads=heads, epilogue=epilogue), [step.count, partials, results, *buffers]
        )

    def move(self, moves: Sequence[Sequence[Move]]) -> None:
        """For each window, the accepted guesses that are not yet where their positions belong."""
        for buffer, each in zip(self._moves, moves, strict=True):
            words = [len(each), *(word for move in each for word in move)]
            buffer.bytes.view(np.int64)[: len(words)] = words
        self._move()

    def _heads(self, op: Attention) -> Heads:
        table = self._layout.windows.index(op.window)
        return Heads(op.heads, op.kv_heads, op.head_size, op.latent, self._layout.page_bytes[table], table)

    def _buffer(self, key: Hashable, size: int, fill: Callable[[int], Launch] | None = None) -> int:
        """Memory that all layers with the same key share, with the launch that fills it at the start of a step."""
        if key not in self._shared:
            self._shared[key] = self._device.reserve(size, huge=False)
            self.preparations += [fill(self._shared[key].address)] if fill else []
        return self._shared[key].address

    def _angles(self, rope: Rope | None) -> int:
        if rope is None:
            return 0
        kernel = pages.rope_angles(half=len(rope.frequencies), magnitude=rope.magnitude)
        rows = [self._inputs.count, self._inputs.rows]
        size = 8 * MAX_ROWS * len(rope.frequencies)
        both = rope.frequencies + (rope.long_frequencies or rope.frequencies)
        return self._buffer(rope, size, lambda at: Launch(kernel, [*rows, self._weights.vector(both), at]))

    def _plan(self, heads: Heads, window: int | None) -> list[int]:
        """The addresses of the count of pieces of work, of the pieces, and of each row's partial results."""
        kernel = attention.plan_attention(most=self._nests.tiling.rows(heads), window=window)
        work_end = 64 + 8 * len(Work._fields) * MAX_PARTIALS
        enough = -(-8 * self._device.workers // heads.keys)  # tiles that give each worker several items

        def parts(start: int) -> list[int]:
            return [start, start + 64, start + work_end]

        size, rows = work_end + 8 * len(Partials._fields) * MAX_ROWS, [self._inputs.count, self._inputs.rows]
        return parts(self._buffer(kernel, size, lambda at: Launch(kernel, [*rows, enough, *parts(at)])))

    def _move_launch(self, heads: Heads, offsets: list[int]) -> Launch:
        moves, pool = self._moves[heads.table].address, self._memory.pages[heads.table].address
        return Launch(
            pages.move_keys(heads=heads),
            [moves, moves + 8, pool, self._weights.vector(offsets, np.int64), len(offsets)],
        )
