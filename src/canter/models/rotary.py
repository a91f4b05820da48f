"""Rotary frequencies under each way of stretching the context. They use `math`, since NumPy's bits vary by CPU."""

import math
from collections.abc import Sequence
from dataclasses import replace

from canter.checkpoint import Metadata
from canter.errors import ModelError
from canter.graph.ops import Rope

LEAST_BASE = 1.001  # YaRN divides by the base's logarithm


def plain(base: float, size: int) -> Rope:
    if size < 2 or size % 2:
        raise ModelError(f"the rotary embedding covers {size} elements of a head, which is not a number of pairs")
    return Rope(tuple(base ** (-2 * pair / size) for pair in range(size // 2)))


def slowed(rope: Rope, divisors: Sequence[float]) -> Rope:
    return replace(rope, frequencies=tuple(f / divisor for f, divisor in zip(rope.frequencies, divisors, strict=True)))


def linear(rope: Rope, factor: float) -> Rope:
    return slowed(rope, [factor] * len(rope.frequencies))


def llama3(rope: Rope, factor: float, original_context: int, low: float, high: float) -> Rope:
    """Pairs that turned under `low` times in the original context slow by `factor`, and those over `high` stay."""
    turns = [original_context * frequency / math.tau for frequency in rope.frequencies]
    return _blend(rope, factor, [1 - _ramp(count, low, high) for count in turns])


def yarn(
    rope: Rope, base: float, factor: float, original_context: int, slow: float, fast: float, truncate: bool
) -> Rope:
    """Like `llama3`, but the ramp between `fast` and `slow` turns is linear in the pair's index."""
    pairs = len(rope.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original_context / (times * math.tau), base)

    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return _blend(rope, factor, [_ramp(pair, first, last) for pair in range(pairs)])


def read_yarn(keys: Metadata, rope: Rope, base: float, factor: float, original_context: int) -> Rope:
    """`yarn`, with the options that both kinds of file name alike."""
    slow, fast = keys.real("beta_slow", 1), keys.real("beta_fast", 32)
    return yarn(rope, base, factor, original_context, slow, fast, keys.flag("truncate", True))


def longrope(short: Rope, long: Rope, original_context: int) -> Rope:
    """`short` for sequences that fit the original context, and `long` for the others."""
    return replace(short, long_frequencies=long.frequencies, short_length=original_context)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _ramp(x: float, start: float, stop: float) -> float:
    return float(x > start) if start == stop else min(max((x - start) / (stop - start), 0), 1)


def _blend(rope: Rope, factor: float, shares: Sequence[float]) -> Rope:
    """Each frequency, its share of the way to being divided by `factor`."""
    return slowed(rope, [1 / (1 - share + share / factor) for share in shares])
