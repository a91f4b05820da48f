"""The two halves of a LoRA product. Each row reads the matrices of its own adapter, which are float16."""

from itertools import accumulate
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.compiler.language import *
from canter.kernels.epilogue import Epilogue, from_memory

RANK_GROUP = 4  # rows of A that are multiplied together; a rank is padded to whole groups
AHEAD = 1024  # numbers between a read and its prefetch


class Term(NamedTuple):
    """A table has one for each adapter's number and each of an op's weights. With no term, the rank is 0."""

    down: int
    up: int
    rank: int
    factor: float


def _run(columns: int) -> int:
    """The width of a sum over the inputs. It is part of that sum's definition, so no CPU may choose it."""
    return gcd(columns, 32)


def _tile(widths: tuple[int, ...]) -> int:
    """Outputs that are summed side by side, each in the order of its ranks."""
    return gcd(*widths, 64)


def packed(down: NDArray[np.float16], up: NDArray[np.float16], widths: tuple[int, ...]) -> NDArray[np.float16]:
    """A and then B, each in the order in which it is read."""
    padding, columns = -len(down) % RANK_GROUP, down.shape[1]
    groups = np.pad(down, ((0, padding), (0, 0))).reshape(-1, RANK_GROUP, columns // _run(columns), _run(columns))
    tiles = np.pad(up, ((0, 0), (0, padding))).reshape(-1, _tile(widths), len(down) + padding)
    return np.concatenate([groups.swapaxes(1, 2).ravel(), tiles.swapaxes(1, 2).ravel()])


@kernel
def adapt_down(
    count: Ptr[i64], adapters: Ptr[i32], terms: Table[Term], inputs: Rows[f32], results: Ptr[f32],
    *, columns: int, parts: int, rank: int,
) -> None:  # fmt: skip
    """results[row, part] = factor × A @ inputs[row]. `rank` is the highest."""
    run, groups = _run(columns), rank // RANK_GROUP
    lanes = vector_lanes(run)
    for item in parallel(parts * groups * count[0], threads_for(columns // 8)):
        row, group = item % count[0], item // count[0]
        part, first = group // groups, group % groups * RANK_GROUP
        term = terms[adapters[row].to(i64) * parts + part]
        with when(first < term.rank):
            weights = pointer(term.down, f16) + first * columns
            sums = [Var(full(0.0, f32, lanes)) for _ in range(RANK_GROUP)]
            for column in team_loop(0, columns, lanes):
                x, start = inputs[row].load(column, lanes), column * RANK_GROUP
                if lanes < run:
                    start -= column % run * (RANK_GROUP - 1)
                for index, partial in enumerate(sums):
                    partial.value = fma(_read(weights + (start + index * run), lanes), x, partial.value)
            totals = [across(Value.__add__, total(partial.value)) * term.factor.to(f32) for partial in sums]
            with alone():
                for index, value in enumerate(totals):
                    results[(row * parts + part) * rank + first + index] = value


@kernel
def adapt_up(
    count: Ptr[i64], adapters: Ptr[i32], terms: Table[Term], inputs: Ptr[f32], buffers: Rest,
    *, widths: tuple[int, ...], rank: int, epilogue: Epilogue,
) -> None:  # fmt: skip
    """B @ inputs[row, part] for each part, side by side."""
    tile, span = _tile(widths), epilogue.span(gcd(epilogue.width, 512))
    lanes = vector_lanes(tile)
    for item in parallel(epilogue.width // span * count[0], threads_for(span)):
        row, first = item % count[0], item // count[0] * span
        sums = scratch(f32, span)
        for offset in team_loop(0, span, lanes):
            part, output = full(0, i64), first + offset
            for index, start in enumerate(accumulate(widths[:-1]), 1):
                beyond = first + offset >= start
                part, output = where(beyond, index, part), where(beyond, first + offset - start, output)
            term = terms[adapters[row].to(i64) * len(widths) + part]
            weights = pointer(term.up, f16) + (output // tile * tile * term.rank + output % tile)
            x, partial = inputs + (row * len(widths) + part) * rank, Var(full(-0.0, f32, lanes))
            for inner in loop(term.rank):
                partial.value = fma(_read(weights + inner * tile, lanes), x[inner], partial.value)
            sums.store(offset, partial.value)
        epilogue.emit(buffers, row, first, span, from_memory(sums))


def _read(weights: Ptr[f16], lanes: int) -> Value:
    """The matrices are too short for a CPU to begin prefetching by itself."""
    for line in range(0, lanes, 32) if lanes > 1 else ():
        weights.prefetch(AHEAD + line)
    return weights.load(0, lanes).to(f32)
