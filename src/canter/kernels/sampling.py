"""Choosing tokens and reporting logprobs, with no sort."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from canter.compiler.language import *
from canter.graph.batch import Row
from canter.kernels.logits import WORD, Rule, Sampling, each_row, padded
from canter.kernels.math import decay, log
from canter.kernels.noise import Noise
from canter.kernels.scans import Ranked, among_equals, rank, scan_lanes, set_lanes

NOT_FINITE, ALL_BANNED = -1, -2  # in place of a token
LIKELY = 2.0**-12  # of the likeliest token's weight: the tokens above it are few, and nearly always have the answer
WIDENING = 2.0**-6  # how much lower to look each time that they do not


class Choice(NamedTuple):
    token: int
    logprob: float
    likeliest: int  # after the processors, for lookahead to recycle


def _sum(x: Value) -> Value:
    return across(Value.__add__, total(x))


@kernel
def measure_logits(
    count: Ptr[i64], rules: Table[Rule], rows: Rows[f32], choices: Table[Choice], alternatives: Ptr[i64],
    logprobs: Ptr[f32], *, vocabulary: int, most_alternatives: int,
) -> None:  # fmt: skip
    """Before any processor: check that the logits are numbers, and keep their logprobs for the rows that want them."""
    size, lanes = padded(vocabulary), scan_lanes()
    for row, rule, logits in each_row(count, rules, rows):
        for token in team_loop(vocabulary, size):
            logits[token] = 0.0
        magnitudes = Var(full(0, i32, lanes))  # as integers, among which NaN is the largest
        for start in team_loop(0, size, lanes):
            magnitudes.value = maximum(magnitudes.value, absolute(logits.load(start, lanes)).view(i32))
        for token in team_loop(vocabulary, size):
            logits[token] = -inf
        finite = across(maximum, reduce(maximum, magnitudes.value)) < full(inf, f32).view(i32)
        with alone():
            choices[row] = where(finite, 0, NOT_FINITE), 0.0, 0

        with when(finite & (rule.logprobs >= 0)):
            best = Table(alternatives + row * (2 * most_alternatives), Ranked)
            rank(logits, size, best, maximum(rule.logprobs, 1))
            largest, mass = best[0].value.to(f32), Var(full(0.0, f32, lanes))
            for start in team_loop(0, size, lanes):
                mass.value += decay(logits.load(start, lanes) - largest)
            own, log_mass = logprobs + row * size, log(_sum(mass.value))
            for start in team_loop(0, size, lanes):
                own.store(start, logits.load(start, lanes) - largest - log_mass)
            for index in team_loop(rule.logprobs):
                best[index] = best[index].token, own[best[index].token]


@kernel
def choose_tokens(
    count: Ptr[i64], rules: Table[Rule], rows: Rows[f32], samplings: Table[Sampling], wanted: Ptr[i64],
    batch: Table[Row], choices: Table[Choice], logprobs: Ptr[f32], *, vocabulary: int,
) -> None:  # fmt: skip
    for row, rule, logits in each_row(count, rules, rows):
        sampling = samplings[row]
        with when(choices[row].token != NOT_FINITE):
            best, token, logprob = Table(scratch(i64, 2), Ranked), Var(rule.given), Var(0.0)
            rank(logits, padded(vocabulary), best, full(1, i64))
            first = best[0]
            with when(rule.given < 0):
                token.value = where(first.value > -inf, first.token, ALL_BANNED)
                with when((sampling.temperature > 0.0) & (absolute(first.value) < inf)):
                    noise = Noise(rule.seed, batch[wanted[row]].position + 1)
                    token.value = _sample(logits, vocabulary, first, sampling, noise)
            with when((rule.logprobs >= 0) & (token.value >= 0)):
                logprob.value = logprobs[row * padded(vocabulary) + token.value]
            with alone():
                choices[row] = token.value, logprob.value, first.token


class _Likely:
    """The weights above a floor, gathered so that searches are short, and padded with zeros to whole words."""

    def __init__(self, weights: Ptr[f32], size: int) -> None:
        self._weights, self._size, self._values = weights, size, scratch(f32, size + WORD)
        self.floor, self._length = Var(1.0), Var(0)

    def widen_while(self, too_few: Callable[[], Value]) -> None:
        with repeat_while(lambda: too_few() & (self.floor.value > 0.0)):
            lower = minimum(self.floor.value * WIDENING, LIKELY)
            self.floor.value = where(lower > LIKELY**4, lower, 0.0)
            self._gather()

    def _gather(self) -> None:
        """Each member of a team gathers into the first of the places that are its own, so the order is fixed."""
        lanes, team, found = scan_lanes(), team_size(), Var(0)
        zeros, own = full(0.0, f32, lanes), self._values + member() * lanes
        for start in team_loop(0, self._size, lanes) if team > 1 else ():
            self._values.store(start, zeros)
        for start in team_loop(0, self._size, lanes):
            for token in set_lanes(self._weights.load(start, lanes) > self.floor.value, start):
                own[found.value + found.value // lanes * lanes * (team - 1)] = self._weights[token]
                found.value += 1
        if team > 1:
            most = across(maximum, found.value.to(i32)).to(i64)
            self._length.value = minimum((most + lanes - 1) // lanes * lanes * team, self._size)
        else:
            self._values.store(found.value, zeros)
            self._length.value = found.value

    def above(self, level: Value) -> tuple[Value, Value]:
        """The sum and the number of the weights above `level`."""
        lanes = scan_lanes() // 2
        mass, number = Var(full(0.0, f32, lanes)), Var(full(0, i32, lanes))
        for start in team_loop(0, self._length.value, lanes):
            each = self._values.load(start, lanes)
            mass.value += where(each > level, each, 0.0)
            number.value += (each > level).to(i32)
        return _sum(mass.value), _sum(number.value).to(f32)

    def crossing(self, target: Value, by_number: bool) -> Value:
        """Going down from the largest, the weight at which their sum, or their number, passes `target`.

        Floats order as their bits do, so a bisection of the bits finds it exactly.
        """
        self.widen_while(lambda: self.above(full(0.0, f32))[by_number] <= target)
        low, high = Var(full(0, i32)), Var(full(1.0, f32).view(i32))
        with repeat_while(lambda: high.value - low.value > 1):
            middle = (low.value + high.value) >> 1
            passed = self.above(middle.view(f32))[by_number] > target
            low.value, high.value = where(passed, middle, low.value), where(passed, high.value, middle)
        return high.value.view(f32)


def _weigh(logits: Ptr[f32], size: int, largest: Value, coldness: Value) -> tuple[Ptr[f32], Value]:
    """Each token's weight in [0, 1], and their sum."""
    lanes, weights = scan_lanes(), scratch(f32, size)
    sums = Var(full(0.0, f32, lanes))
    for start in team_loop(0, size, lanes):
        logit = logits.load(start, lanes)
        each = where(logit > -inf, decay((logit - largest) * coldness), 0.0)
        weights.store(start, each)
        sums.value += each
    return weights, _sum(sums.value)


def _sample(logits: Ptr[f32], vocabulary: int, first: Traced, sampling: Traced, noise: Noise) -> Value:
    """Lay the tokens end to end by falling weight, ties by id. Top-k and top-p each cut that line short, and min-p
    sets a floor. The tokens that are left then race."""
    size = padded(vocabulary)
    weights, whole = _weigh(logits, size, first.value.to(f32), minimum(1.0 / sampling.temperature, 1e30).to(f32))
    line, likely = Var(whole), _Likely(weights, size)
    least, equals_before = Var(0.0), Var(inf)  # the last token's weight, and how many of that weight come before it

    def cut(target: Value, by_number: bool) -> None:
        level = likely.crossing(target, by_number)
        mass, number = likely.above(level)
        before = target - number if by_number else floor((target - mass) / level)
        with when((level > least.value) | ((level == least.value) & (before < equals_before.value))):
            least.value, equals_before.value = level, before
        line.value = minimum(mass + (before + 1.0) * level, line.value)

    with when((sampling.top_k > 0) & (sampling.top_k < vocabulary)):
        cut((sampling.top_k - 1).to(f32), by_number=True)
    with when(sampling.top_p < 1.0):
        cut(line.value * sampling.top_p.to(f32) * (1 - 2.0**-23), by_number=False)
    last = Var(full(size, i64))  # of the tokens whose weight is the least
    with when(sampling.min_p.to(f32) > least.value):
        least.value, equals_before.value = sampling.min_p.to(f32), inf
    with when(equals_before.value < inf):
        last.value = among_equals(weights, size, least.value, equals_before.value, last.value)
    return _race(weights, size, noise, least.value, last.value, first.token)


def _race(weights: Ptr[f32], size: int, noise: Noise, least: Value, last: Value, likeliest: Value) -> Value:
    """The token with the most weight for its wait. Few can beat the best so far, and only those are looked at."""
    lanes, best, winner = scan_lanes(), Var(weights[likeliest] / noise.wait(likeliest)), Var(likeliest)
    for start in team_loop(0, size, lanes):
        each = weights.load(start, lanes)
        with when(pack_bits(each >= least) != 0):
            hopeful = (each >= least) & (each > best.value * noise.least_wait(iota(lanes) + start.to(i32)))
            for token in set_lanes(hopeful, start):
                speed = weights[token] / noise.wait(token)
                ahead = (speed > best.value) | ((speed == best.value) & (token < winner.value))
                with when(ahead & ((weights[token] > least) | (token <= last))):
                    best.value, winner.value = speed, token
    fastest = across(maximum, best.value)
    return across(minimum, where(best.value == fastest, winner.value.to(i32), size)).to(i64)
