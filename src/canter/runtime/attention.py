"""The launches of a model's attention layers, and the work that the layers share."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from canter.compiler.kernel import Kernel
from canter.devices.device import Launch, Memory
from canter.graph.batch import Row
from canter.graph.ops import Attention, Rope, SharedAttention
from canter.graph.tensor import Tensor
from canter.kernels import attention, pages
from canter.kernels.attention import MAX_PARTIALS, TRAILER, Partials, Work
from canter.kernels.by_device import kernels_for
from canter.kernels.epilogue import Epilogue
from canter.kernels.pages import Heads
from canter.runtime.batch import Batch
from canter.runtime.state import State
from canter.runtime.store import WeightStore


class _Step(NamedTuple):
    """The addresses of the number of rows that a layer runs on, and of those rows."""

    size: int
    rows: int


class AttentionLayers:
    def __init__(self, state: State, batch: Batch, store: WeightStore) -> None:
        self._state, self._batch, self._store, self._device = state, batch, store, store.device
        self._shared: dict[Hashable, Memory] = {}
        self._kernels = kernels_for(store.device.target)
        self.preparations: list[Launch] = []  # to run once a step, before any layer

    def launches(
        self, tensor: Tensor, op: Attention, inputs: list[int], epilogue: Epilogue, buffers: list[int], narrow: bool
    ) -> Iterator[Launch]:
        keeper = self._state.layout.keeper(tensor)
        heads, step = self._state.heads(op), self._step(narrow, ahead=isinstance(op, SharedAttention) and op.ahead)
        paging, queries, results = self._paging(keeper, heads, step), self._queries(heads), self._results(heads)
        work_count, work, partials = self._plan(step, heads, op.window)
        half, angles = len(op.rope.frequencies) if op.rope else 0, self._angles(step, op.rope)
        if isinstance(op, SharedAttention):
            kernel = pages.turn_queries(heads=heads, half=half, scale=op.scale)
            yield Launch(kernel, [step.size, angles, queries, *inputs])
        else:
            inputs = inputs + inputs[2:] if op.latent else inputs  # the keys stand in for the values
            yield Launch(pages.store_keys(heads=heads, half=half, scale=op.scale), [*paging, angles, queries, *inputs])
        yield Launch(
            attention.attend(tiling=self._kernels.tiling, heads=heads, window=op.window, softcap=op.softcap),
            [work_count, work, *paging, queries, results],
        )
        yield self._finishing(op, epilogue, [step.size, partials, results], buffers)

    def angles(self, rope: Rope) -> int:
        """The address of every row's cosines and sines."""
        return self._angles(self._step(narrow=False), rope)

    def _finishing(self, op: Attention, epilogue: Epilogue, partial_results: list[int], buffers: list[int]) -> Launch:
        kernel = self._kernels.finish_attention(
            heads=self._state.heads(op), has_sinks=bool(op.sinks), epilogue=epilogue
        )
        return Launch(kernel, [*partial_results, self._store.vector(op.sinks.values()) if op.sinks else 0, *buffers])

    def _paging(self, tensor: Tensor, heads: Heads, step: _Step) -> list[int]:
        """The arguments by which a kernel finds a layer's keys."""
        offset = self._state.layout.offsets[tensor]
        return [*step, self._batch.tables, self._state.addresses[heads.table] + offset]

    def _queries(self, heads: Heads) -> int:
        size = 4 * self._batch.max_rows * heads.queries * heads.size
        return self._buffer(("queries", heads.queries, heads.size), size)

    def _results(self, heads: Heads) -> int:
        assert self._batch.max_rows <= MAX_PARTIALS
        size = 4 * MAX_PARTIALS * heads.queries * (heads.size + TRAILER)
        return self._buffer(("results", heads.queries, heads.size), size)

    def _enough(self, heads: Heads) -> int:
        """So many tiles give each worker several items."""
        return -(-8 * self._device.workers // heads.keys)

    def _step(self, narrow: bool, *, ahead: bool = False) -> _Step:
        batch = self._batch

        def made_by(kernel: Kernel, count: int, *sources: int) -> _Step:
            size = 8 * len(Row._fields) * batch.max_rows
            return _Step(count, self._buffer((kernel, count), size, lambda at: Launch(kernel, [count, *sources, at])))

        step = _Step(batch.count, batch.rows)
        if narrow:
            step = made_by(attention.wanted_rows(), batch.wanted_count, batch.wanted, batch.rows)
        return made_by(attention.rows_ahead(), *step) if ahead else step

    def _buffer(self, key: Hashable, size: int, fill: Callable[[int], Launch] | None = None) -> int:
        """Memory that all layers with the same key share, with the launch that fills it at the start of a step."""
        if key not in self._shared:
            self._shared[key] = self._device.reserve(size, huge=False)
            self.preparations += [fill(self._shared[key].address)] if fill else []
        return self._shared[key].address

    def _angles(self, step: _Step, rope: Rope | None, lag: int = 0) -> int:
        if rope is None:
            return 0
        kernel = pages.rope_angles(half=len(rope.frequencies), magnitude=rope.magnitude, lag=lag)
        size = 8 * self._batch.max_rows * len(rope.frequencies)
        both = rope.frequencies + (rope.long_frequencies or rope.frequencies)
        return self._buffer((step, rope, lag), size, lambda at: Launch(kernel, [*step, self._store.vector(both), at]))

    def _plan(self, step: _Step, heads: Heads, window: int | None) -> list[int]:
        """The addresses of the count of pieces of work, of the pieces, and of each row's partial results."""
        most, max_rows = self._kernels.tiling.rows(heads), self._batch.max_rows
        kernel = attention.plan_attention(most=most, window=window, max_rows=max_rows)
        work_end = 64 + 8 * len(Work._fields) * MAX_PARTIALS
        enough = self._enough(heads)

        def parts(start: int) -> list[int]:
            return [start, start + 64, start + work_end]

        size = work_end + 8 * len(Partials._fields) * max_rows
        return parts(self._buffer((step, kernel), size, lambda at: Launch(kernel, [*step, enough, *parts(at)])))
