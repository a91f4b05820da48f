"""Adapters' matrices in a device's memory, and their launches."""

import struct
from collections.abc import Iterator

import numpy as np

from canter.compiler.memory import record_format
from canter.devices.device import Launch
from canter.graph.adapters import Adapt, LowRank, terms_of
from canter.kernels.adapters import RANK_GROUP, Term, adapt_down, adapt_up, packed
from canter.kernels.epilogue import Epilogue
from canter.runtime.batch import Batch
from canter.runtime.store import WeightStore

_TERM = struct.Struct(record_format(Term))


class AdapterLayers:
    """The launches of a program's `Adapt` ops."""

    def __init__(self, batch: Batch, store: WeightStore) -> None:
        self._batch, self._store = batch, store
        self._between: dict[int, int] = {}  # the buffers between the two kernels, by their widths

    def launches(
        self, op: Adapt, inputs: list[int], epilogue: Epilogue, buffers: list[int], narrow: bool
    ) -> Iterator[Launch]:
        batch, widths = self._batch, tuple(weight.rows for weight in op.weights)
        rows = [batch.wanted_count, batch.wanted_adapters] if narrow else [batch.count, batch.adapters]
        terms = b"".join(
            _TERM.pack(*self._place(terms_of(weight).get(number), widths))
            for number in range(batch.adapter_count + 1)
            for weight in op.weights
        )
        table, rank = self._store.vector(np.frombuffer(terms, np.uint8), np.uint8), max(map(_padded_rank, op.terms))
        if (width := len(widths) * rank) not in self._between:
            self._between[width] = self._store.device.allocate(4 * batch.max_rows * width)
        down = adapt_down(columns=op.weights[0].columns, parts=len(widths), rank=rank)
        up = adapt_up(widths=widths, rank=rank, epilogue=epilogue)
        yield Launch(down, [*rows, table, *inputs, self._between[width]])
        yield Launch(up, [*rows, table, self._between[width], *buffers])

    def _place(self, term: LowRank | None, widths: tuple[int, ...]) -> Term:
        if term is None:
            return Term(down=0, up=0, rank=0, factor=0.0)
        address, rank = self._store.vector(packed(term.down, term.up, widths), np.float16), _padded_rank(term)
        return Term(down=address, up=address + 2 * rank * term.down.shape[1], rank=rank, factor=term.factor)


def _padded_rank(term: LowRank) -> int:
    return -(-len(term.down) // RANK_GROUP) * RANK_GROUP
