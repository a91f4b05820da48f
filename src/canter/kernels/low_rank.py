"""How LoRA's two float16 matrices are laid out and multiplied. Each is stored in the order in which it is read."""

from itertools import accumulate
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.compiler.language import *
from canter.graph.adapters import RANK_GROUP, LowRank

AHEAD = 1024  # numbers between a read and its prefetch


class Term(NamedTuple):
    """An op's table has one for each adapter's number and each of its weights. Where there is none, the rank is 0."""

    address: int  # of A or of B
    rank: int
    factor: float


def run_of(columns: int) -> int:
    """The width of a sum over the inputs. It is part of that sum's definition, so no CPU may choose it."""
    return gcd(columns, 32)


def tile_of(widths: tuple[int, ...]) -> int:
    """How many outputs are stored side by side."""
    return gcd(*widths, 32)


def packed_down(term: LowRank) -> NDArray[np.float16]:
    """[group of ranks, run of inputs, rank, input]"""
    rank, columns = term.down.shape
    padded = np.pad(term.down, ((0, term.padded_rank - rank), (0, 0)))
    return padded.reshape(-1, RANK_GROUP, columns // run_of(columns), run_of(columns)).swapaxes(1, 2)


def packed_up(term: LowRank, widths: tuple[int, ...]) -> NDArray[np.float16]:
    """[tile of outputs, rank, output]"""
    padded = np.pad(term.up, ((0, 0), (0, term.padded_rank - len(term.down))))
    return padded.reshape(-1, tile_of(widths), term.padded_rank).swapaxes(1, 2)


def down_products(term: Traced, x: Ptr[f32], columns: int, first: Value) -> list[Value]:
    """A group of the elements of factor × A @ x, from the `first` on."""
    run, weights = run_of(columns), pointer(term.address, f16) + first * columns
    lanes = vector_lanes(run)
    sums = [Var(full(0.0, f32, lanes)) for _ in range(RANK_GROUP)]
    for column in team_loop(0, columns, lanes):
        within = column % run if lanes < run else 0
        inputs, start = x.load(column, lanes), weights + ((column - within) * RANK_GROUP + within)
        for index, partial in enumerate(sums):
            partial.value = fma(_read(start + index * run, lanes), inputs, partial.value)
    return [across(Value.__add__, total(partial.value)) * term.factor.to(f32) for partial in sums]


def up_product(
    terms: Table[Term], adapter: Value, x: Ptr[f32], rank: int, widths: tuple[int, ...], column: Value, lanes: int
) -> Value:
    """Some outputs of one tile of B @ x. The weights' outputs are side by side, and each has `rank` elements of `x`."""
    part, output, tile = full(0, i64), column, tile_of(widths)
    for index, start in enumerate(accumulate(widths[:-1]), 1):
        part, output = where(column >= start, index, part), where(column >= start, column - start, output)
    term = terms[adapter * len(widths) + part]
    weights = pointer(term.address, f16) + (output // tile * tile * term.rank + output % tile)
    partial = Var(full(-0.0, f32, lanes))
    for group in loop(0, term.rank, RANK_GROUP):
        for inner in (group + within for within in range(RANK_GROUP)):
            partial.value = fma(_read(weights + inner * tile, lanes), x[part * rank + inner], partial.value)
    return partial.value


def _read(weights: Ptr[f16], lanes: int) -> Value:
    """The matrices are too short for a CPU to begin prefetching by itself."""
    if lanes > 1:
        weights.prefetch(AHEAD)
    return weights.load(0, lanes).to(f32)
