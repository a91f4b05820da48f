"""Kernels that carry state from token to token.

Each row reads one slot and writes one, so a trunk updates its slot in place, and a guess leaves its parent's alone.
An item is some columns of all the rows, in order. Position 0 reads nothing, so a new sequence's slot needs no clearing.
"""

from collections.abc import Callable
from math import gcd

import numpy as np

from canter.compiler.language import *
from canter.graph.batch import Row
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.math import decay, decay_minus_one


def _scan(
    count: Value, rows: Table[Row], slots: Rows[f32], buffers: Rest, epilogue: Epilogue,
    step: Callable[[Value, Value, int, Value, Ptr[f32], Ptr[f32]], Value], tile: int | None = None,
) -> None:  # fmt: skip
    """`step(row, column, lanes, first, state before, state after)` gives a `tile` of results, by default a register.

    On a GPU it gives one, and a column stays with one thread through all the rows.
    """
    span = epilogue.span(tile or gcd(epilogue.width, 128))
    lanes = vector_lanes(tile or gcd(span, target().lanes))
    for item in parallel(epilogue.width // span, threads_for(span)):
        results = scratch(f32, span)
        for row in loop(count):
            before, after = (slots[slot] for slot in (rows[row].source, rows[row].target))
            first = rows[row].position == 0
            for offset in team_loop(0, span, lanes):
                results.store(offset, step(row, item * span + offset, lanes, first, before, after))
            epilogue.emit(buffers, row, item * span, span, from_memory(results))


@kernel
def convolve(
    count: Ptr[i64], rows: Table[Row], slots: Rows[f32], inputs: Rows[f32],
    weights: Ptr[f32], buffers: Rest, *, taps: int, epilogue: Epilogue,
) -> None:  # fmt: skip
    """`weights` is [tap, column], and the state is the inputs before this one, oldest first."""
    width = epilogue.width

    def step(row: Value, column: Value, lanes: int, first: Value, before: Ptr[f32], after: Ptr[f32]) -> Value:
        history = [where(first, 0.0, before.load(tap * width + column, lanes)) for tap in range(taps - 1)]
        history.append(inputs[row].load(column, lanes))
        result = history[0] * weights.load(column, lanes)
        for tap in range(1, taps):
            after.store((tap - 1) * width + column, history[tap])
            result = fma(history[tap], weights.load(tap * width + column, lanes), result)
        return result

    _scan(count[0], rows, slots, buffers, epilogue, step)


@kernel
def rg_lru(
    count: Ptr[i64], rows: Table[Row], slots: Rows[f32], inputs: Rows[f32],
    log_decays: Rows[f32], buffers: Rest, *, epilogue: Epilogue,
) -> None:  # fmt: skip
    def step(row: Value, column: Value, lanes: int, first: Value, before: Ptr[f32], after: Ptr[f32]) -> Value:
        x = inputs[row].load(column, lanes)
        loss = decay_minus_one(log_decays[row].load(column, lanes))  # a − 1
        gain = sqrt(-loss * (loss + 2.0))
        state = where(first, x, fma(loss + 1.0, before.load(column, lanes), gain * x))
        after.store(column, state)
        return state

    _scan(count[0], rows, slots, buffers, epilogue, step)


@kernel
def delta_rule(
    count: Ptr[i64], rows: Table[Row], slots: Rows[f32], queries: Rows[f32], keys: Rows[f32], values: Rows[f32],
    log_decays: Rows[f32], rates: Rows[f32], buffers: Rest,
    *, key_heads: tuple[int, ...], key_size: int, value_size: int, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Columns of the state never mix, so it is kept as [run of columns, key element, column], a run to a tile."""
    run = gcd(value_size, vector_lanes(4 * target().lanes, 32))

    def step(row: Value, column: Value, lanes: int, first: Value, before: Ptr[f32], after: Ptr[f32]) -> Value:
        head = column // value_size
        key_start = constants(np.array(key_heads, np.int32), i32)[head] * key_size
        query, key = queries[row] + key_start, keys[row] + key_start
        kept = decay(log_decays[row][head])
        start = column // run * run * key_size + column % run
        new = after + start
        with when(first):
            for element in loop(key_size):
                new.store(element * run, full(0.0, f32, lanes))
        old = pointer(where(first, new.address, (before + start).address), f32)
        recalled, result = Var(full(0.0, f32, lanes)), Var(full(0.0, f32, lanes))
        for element in loop(key_size):
            recalled.value = fma(key[element], old.load(element * run, lanes), recalled.value)
        change = fma(recalled.value, -kept, values[row].load(column, lanes)) * rates[row][head]
        for element in loop(key_size):
            state = fma(key[element], change, old.load(element * run, lanes) * kept)
            new.store(element * run, state)
            result.value = fma(query[element], state, result.value)
        return result.value

    _scan(count[0], rows, slots, buffers, epilogue, step, run)
