"""Searches of a row of logits whose result depends on order. One thread walks the row, and a team makes passes."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from canter.compiler.language import *
from canter.kernels.logits import WORD


class Ranked(NamedTuple):
    token: int
    value: float


def scan_lanes() -> int:
    """A GPU's thread takes several too, so that several loads are under way at once."""
    return vector_lanes(WORD, 4)


def set_lanes(mask: Value, start: Value) -> Iterator[Value]:
    bits = Var(pack_bits(mask))
    with repeat_while(lambda: bits.value != 0):
        yield start + lowest_bit(bits.value)
        bits.value &= bits.value - 1


def rank(logits: Ptr[f32], size: int, best: Table[Ranked], count: Value) -> None:
    """The `count` largest logits, in order. Ties go to the lower token."""
    if team_size() > 1:
        _rank_by_passes(logits, size, best, count)
        return
    for index in loop(count):
        best[index] = 0, -inf
    bar = Var(-inf)
    for start in loop(0, size, WORD):
        for token in set_lanes(logits.load(start, WORD) > bar.value, start):
            place, logit = Var(count - 1), logits[token]
            with when(logit > bar.value):
                with repeat_while(
                    lambda: (place.value > 0) & (best[maximum(place.value - 1, 0)].value < logit.to(f64))
                ):
                    best[place.value] = best[place.value - 1]
                    place.value -= 1
                best[place.value] = token, logit
                bar.value = best[count - 1].value


def _rank_by_passes(logits: Ptr[f32], size: int, best: Table[Ranked], count: Value) -> None:
    lanes, last, last_token = scan_lanes(), Var(inf), Var(full(-1, i32))
    for index in loop(count):
        largest, own = Var(-inf), Var(full(0, i32))
        for start in team_loop(0, size, lanes):
            each = logits.load(start, lanes)
            for lane in range(lanes):
                logit, token = each[lane], start.to(i32) + lane
                unranked = (logit < last.value) | ((logit == last.value) & (token > last_token.value))
                better = unranked & (logit > largest.value)
                largest.value, own.value = where(better, logit, largest.value), where(better, token, own.value)
        last.value = across(maximum, largest.value)
        last_token.value = across(minimum, where(largest.value == last.value, own.value, size))
        with alone():
            best[index] = last_token.value, last.value


def among_equals(weights: Ptr[f32], size: int, level: Value, before: Value, otherwise: Value) -> Value:
    """Of the tokens whose weight is `level`, the last with at most `before` of the others below it."""
    lanes, chosen = scan_lanes(), Var(otherwise)
    if team_size() == 1:
        passed = Var(0.0)
        for start in loop(0, size, lanes):
            for token in set_lanes(weights.load(start, lanes) == level, start):
                chosen.value = where(passed.value <= before, token, chosen.value)
                passed.value += 1.0
        return chosen.value

    # A bisection of the bound below which tokens count. Without ties, its first pass has the answer.
    low, high, bound = Var(full(0, i32)), Var(full(size, i32)), Var(full(size, i32))
    with repeat_while(lambda: low.value < high.value):
        number, latest = Var(full(0, i32)), Var(full(-1, i32))
        for start in team_loop(0, size, lanes):
            tokens = iota(lanes) + start.to(i32)
            equal = (weights.load(start, lanes) == level) & (tokens < bound.value)
            number.value += total(equal.to(i32))
            latest.value = maximum(reduce(maximum, where(equal, tokens, -1)), latest.value)
        few, found = across(Value.__add__, number.value).to(f32) <= before + 1.0, across(maximum, latest.value)
        chosen.value = where(few & (found >= 0), found, chosen.value)
        low.value, high.value = where(few, bound.value, low.value), where(few, high.value, bound.value - 1)
        bound.value = (low.value + high.value + 1) >> 1
    return chosen.value
