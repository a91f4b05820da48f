"""Kernels that measure the machine's ceilings."""

from canter.compiler import Target
from canter.compiler.language import *
from canter.kernels.cpu.tiles import FLOAT_ROWS, FloatTile

STREAMS, ITEM_WORDS = 4, 4096
TERMS = 32  # of each sum in a turn


@kernel
def read_memory(memory: Ptr[u32], items: Value, sink: Ptr[u32]) -> None:
    """Read `items` × ITEM_WORDS words from each of several streams, as a matmul does, and do nothing else."""
    lanes = target().lanes
    for item in parallel(items):
        seen = Var(full(0, u32, lanes))
        for line in loop(item * ITEM_WORDS, (item + 1) * ITEM_WORDS, 16):
            for stream in range(STREAMS):
                for word in range(0, 16, lanes):
                    seen.value |= memory.load(stream * (items * ITEM_WORDS + 272) + line + word, lanes)
        sink.store(item * 16, seen.value)


@kernel
def multiply(count: Value, workers: Value, sink: Ptr[u32], *, highest: int | None) -> None:
    """`count` × `multiply_adds` on each worker, from the cache: of codes up to `highest`, or of floats."""
    lanes = target().lanes
    for item in parallel(workers):
        zeros = sink + item * 1024
        tile = FloatTile(FLOAT_ROWS, 2 * lanes)
        sums = {(vector, token): Var(full(0, i32, lanes)) for vector in range(2) for token in range(4)}
        for turn in loop(count):
            own = zeros + turn % 2 * 256
            if highest is None:
                for term in nonempty_loop(TERMS):
                    tile.add(
                        lambda row: (own.cast(f32) + term)[TERMS * row],
                        lambda at, _: (own.cast(f32) + term % 8 * 2 * lanes).load(at, lanes),
                    )
            else:
                operands = Operands(
                    2,
                    4,
                    highest,
                    lambda vector, quad, plane: own.load((2 * quad + vector + plane) % 16 * lanes, lanes),
                    lambda token, quad: own[8 * token + quad],
                )
                dot(operands, range(8), sums)
        for index, each in enumerate([*tile.sums.values(), *sums.values()]):
            zeros.store(512 + index * lanes, each.value.view(u32))


def multiply_adds(target: Target, highest: int | None) -> int:
    return (FLOAT_ROWS if highest is None else 4) * 2 * target.lanes * TERMS
