"""Adapters' matrices in a device's memory. Each function gives the address of an op's table of `Term`s."""

import struct
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from canter.compiler.memory import record_format
from canter.graph.adapters import AdaptDown, AdaptUp, LowRank, terms_of
from canter.kernels.low_rank import Term, packed_down, packed_up
from canter.quant import Weight
from canter.runtime.store import WeightStore

_TERM = struct.Struct(record_format(Term))


def place_down(op: AdaptDown, adapters: int, store: WeightStore) -> int:
    return _place(op.weights, adapters, store, packed_down)


def place_up(op: AdaptUp, adapters: int, store: WeightStore) -> int:
    return _place(op.weights, adapters, store, partial(packed_up, widths=tuple(weight.rows for weight in op.weights)))


def _place(
    weights: tuple[Weight, ...], adapters: int, store: WeightStore, pack: Callable[[LowRank], NDArray[np.float16]]
) -> int:
    table = bytearray()
    for number in range(adapters + 1):
        for weight in weights:
            if term := terms_of(weight).get(number):
                table += _TERM.pack(store.vector(pack(term), np.float16), term.padded_rank, term.factor)
            else:
                table += bytes(_TERM.size)
    return store.vector(np.frombuffer(table, np.uint8), np.uint8)
