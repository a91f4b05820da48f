"""Kernels that carry state from token to token.

A row's state is a slot, and then the updates of some guesses. A certain row writes a slot, mostly in place. A guess
writes an update, and so leaves its parent's state alone. An item is some columns of all the rows, in order. Position 0
reads nothing, so a new sequence's slot needs no clearing.
"""

from collections.abc import Callable
from functools import partial
from math import gcd

import numpy as np

from canter.compiler.language import *
from canter.graph.batch import Row
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.math import decay, decay_minus_one
from canter.kernels.rowwise import copy


class Slots:
    """One op's part of every slot and of every update. As a parameter, it is the address of five words."""

    def __init__(self, word: Ptr[i64]) -> None:
        words = pointer(word[0], i64)
        self.whole, self.updates = (Rows(pointer(words[index], f32), words[index + 1]) for index in (0, 2))
        self._listed = pointer(words[4], i32)

    def listed(self, index: Value) -> Value:
        """An update that some row reads."""
        return self._listed[index].to(i64)

    def last_update(self, row: Traced) -> Value:
        """Of those that the row reads, or −1."""
        return where(row.updates_stop > row.updates_start, self.listed(maximum(row.updates_stop - 1, 0)), -1)


def _either(condition: Value, one: Ptr[f32], other: Ptr[f32]) -> Ptr[f32]:
    return pointer(where(condition, one.address, other.address), f32)


def _scan(
    count: Value, rows: Table[Row], slots: Slots, buffers: Rest, epilogue: Epilogue,
    step: Callable[[Value, Value, int, Value, Ptr[f32], Ptr[f32]], Value],
) -> None:  # fmt: skip
    """For small states, of which an update is a whole copy.

    `step(row, column, lanes, first, state before, state after)` gives a register of results. On a GPU it gives one, and
    a column stays with one thread through all the rows.
    """
    span = epilogue.span(gcd(epilogue.width, 128))
    lanes = vector_lanes(gcd(span, target().lanes))
    for item in parallel(epilogue.width // span, threads_for(span)):
        results = scratch(f32, span)
        for row in loop(count):
            last, update = slots.last_update(rows[row]), rows[row].update
            before = _either(last < 0, slots.whole[rows[row].source], slots.updates[last])
            after = _either(update < 0, slots.whole[rows[row].target], slots.updates[update])
            first = rows[row].position == 0
            for offset in team_loop(0, span, lanes):
                results.store(offset, step(row, item * span + offset, lanes, first, before, after))
            epilogue.emit(buffers, row, item * span, span, from_memory(results))


@kernel
def convolve(
    count: Ptr[i64], rows: Table[Row], slots: Slots, inputs: Rows[f32],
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
    count: Ptr[i64], rows: Table[Row], slots: Slots, inputs: Rows[f32],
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
def linear_attention(
    count: Ptr[i64], rows: Table[Row], slots: Slots, queries: Rows[f32], keys: Rows[f32], values: Rows[f32],
    log_decays: Rows[f32], rates: Rows[f32], buffers: Rest,
    *, key_heads: tuple[int, ...], key_size: int, value_size: int, delta: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Columns of a matrix never mix, so it is kept as [tile of columns, key element, column]. A tile stays in cache.

    A guess's matrix is only ever in scratch memory, where its child goes on from it. Any other row that needs it
    makes it again from the slot and the updates, with the same arithmetic. An update is [head, (change, key, decay)].
    """
    # Several registers hide the wait for each one's sum. Three or five divide the heads that four do not.
    tile = max(gcd(value_size, vector_lanes(times * target().lanes, 32)) for times in (3, 4, 5))
    span, lanes = epilogue.span(tile), vector_lanes(gcd(tile, target().lanes))
    registers = range(0, vector_lanes(tile), lanes)  # where each starts, among the columns that a thread has of a tile

    def parts_of(update: Value, head: Value) -> tuple[Ptr[f32], Ptr[f32], Ptr[f32]]:
        changes = slots.updates[update] + head * (value_size + key_size + 1)
        return changes, changes + value_size, changes + value_size + key_size

    def load(columns: Ptr[f32]) -> list[Value]:
        return [columns.load(start, lanes) for start in registers]

    def store(columns: Ptr[f32], numbers: list[Value]) -> None:
        for start, register in zip(registers, numbers, strict=True):
            columns.store(start, register)

    def weighted_sum(weights: Ptr[f32], line: Callable[[Value], list[Value]]) -> list[Value]:
        """Of the matrix's line for each key element."""
        sums = [Var(full(0.0, f32, lanes)) for _ in registers]
        for element in loop(key_size):
            weight = weights[element]
            for so_far, register in zip(sums, line(element), strict=True):
                so_far.value = fma(weight, register, so_far.value)
        return [each.value for each in sums]

    def advance(
        old: Ptr[f32], new: Ptr[f32], key: Ptr[f32], change: list[Value], kept: Value, element: Value
    ) -> list[Value]:
        factor, before = key[element], load(old + element * tile)
        after = [fma(factor, each, state * kept) for each, state in zip(change, before, strict=True)]
        store(new + element * tile, after)
        return after

    def catch_up(row: Traced, column: Value, old: Ptr[f32], new: Ptr[f32], first_update: Value) -> Ptr[f32]:
        """The matrix that the row starts from, which is made in `new` unless `old` is it."""
        current = Var(old.address)
        with when(row.position == 0):
            for element in loop(key_size):
                store(new + element * tile, [full(0.0, f32, lanes) for _ in registers])
            current.value = new.address
        for index in loop(first_update, row.updates_stop):
            changes, key, decays = parts_of(slots.listed(index), column // value_size)
            change, kept, before = load(changes + column % value_size), decays[0], pointer(current.value, f32)
            for element in loop(key_size):
                advance(before, new, key, change, kept, element)
            current.value = new.address
        return pointer(current.value, f32)

    def step(index: Value, column: Value, key_start: Value, kept: Value, old: Ptr[f32], new: Ptr[f32]) -> list[Value]:
        query, key, head = queries[index] + key_start, keys[index] + key_start, column // value_size
        change = load(values[index] + column)
        if delta:
            recalled = weighted_sum(key, lambda element: load(old + element * tile))
            change = [fma(known, -kept, value) for known, value in zip(recalled, change, strict=True)]
        change = [each * rates[index][head] for each in change]
        with when(rows[index].update >= 0):
            store(parts_of(rows[index].update, head)[0] + column % value_size, change)
        return weighted_sum(query, partial(advance, old, new, key, change, kept))

    for item in parallel(epilogue.width // span, threads_for(tile)):
        results, guessed = scratch(f32, span), scratch(f32, span * key_size)
        latest = Var(-1)  # the update of the guess whose matrix is in `guessed`
        for index in loop(count[0]):
            row, last = rows[index], slots.last_update(rows[index])
            is_guess, goes_on = row.update >= 0, (last >= 0) & (last == latest.value)
            old = _either(goes_on, guessed, slots.whole[row.source] + item * span * key_size)
            new = _either(is_guess, guessed, slots.whole[row.target] + item * span * key_size)
            first_update = where(goes_on, row.updates_stop, row.updates_start)
            for start in loop(0, span, tile):
                head = (item * span + start) // value_size
                key_start = constants(np.array(key_heads, np.int32), i32)[head] * key_size
                kept = decay(log_decays[index][head])
                with when(is_guess):  # a head's tiles all write the same numbers, so none waits for another
                    _, key, decays = parts_of(row.update, head)
                    decays[0] = kept
                    copy(key, keys[index] + key_start, key_size)
                for offset in team_loop(0, tile, vector_lanes(tile)):
                    column, place = item * span + start + offset, start * key_size + offset
                    before = catch_up(row, column, old + place, new + place, first_update)
                    store(results + start + offset, step(index, column, key_start, kept, before, new + place))
            latest.value = where(is_guess, row.update, latest.value)
            epilogue.emit(buffers, index, item * span, span, from_memory(results))
